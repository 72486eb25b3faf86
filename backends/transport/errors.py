"""How an exchange can fail. Each message completes a sentence that starts with a server's name."""

import errno
import ssl

from discovery.backend import Refused, Unavailable


class Failure(Exception):
    """There is no usable reply."""

    def as_error(self, server: str, if_dropped: str = "") -> Refused | Unavailable:
        """What this means to the core. `if_dropped` is advice for a dropped connection."""
        kind = Refused if isinstance(self, TooLong) else Unavailable
        return kind(f"{server} {self} {if_dropped if isinstance(self, Dropped) else ''}".strip())


class TimedOut(Failure):
    def __init__(self) -> None:
        super().__init__(
            "did not answer in time. It may be frozen, cut off or overloaded, or the cluster may"
            " have lost its quorum."
        )


class Dropped(Failure):
    """The server closed or reset the connection."""

    def __init__(self) -> None:
        super().__init__("dropped the connection. It may have stopped or restarted.")


class Aborted(Failure):
    def __init__(self) -> None:
        super().__init__("had not answered when the client closed the connection.")


class Garbled(Failure):
    """The reply is malformed. The message does not quote it, as it may echo the request's token."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"sent a reply that {problem}. Check the port, whether it wants TLS, and any proxy in"
            " between."
        )


class TooLong(Failure):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(
            f"sent a reply that is endless, or over max_bytes={max_bytes}. Check any proxy in"
            " between, or raise max_bytes."
        )


class NotHandled(Failure):
    """The server has certainly not acted on the request, so another connection may carry it."""

    def __init__(self) -> None:
        super().__init__("takes no more requests. It may be stopping.")


def from_os(error: OSError) -> Failure | OSError:
    """Translate an `OSError`. One with no errno is from a signal handler, and is left alone."""
    if error.errno is None:
        return error
    if isinstance(error, ssl.SSLError):
        return Failure(
            f"failed in TLS ({error}). Check ca_file, server_name, the client certificate, and"
            " that this port speaks TLS."
        )
    if isinstance(error, ConnectionResetError | BrokenPipeError):
        return Dropped()
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return Failure(f"cannot be dialed ({error}). Check this process's limit on descriptors.")
    return Failure(f"cannot be reached ({error}). Check that it is up.")
