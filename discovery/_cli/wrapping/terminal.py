"""Lending the controlling terminal to the command, as a shell does to a job."""

import contextlib
import os
import signal
import stat


class Terminal:
    """The controlling terminal. If there is none, no group has it, and `give_to` does nothing."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)

    @property
    def exists(self) -> bool:
        return self._descriptor is not None

    def is_with(self, group: int) -> bool:
        with contextlib.suppress(OSError):
            return self._descriptor is not None and os.tcgetpgrp(self._descriptor) == group
        return False

    def is_free(self) -> bool:
        """Whether this process is in the foreground, and neither in a pipeline nor after a `&`."""
        with contextlib.suppress(OSError):
            is_piped = any(stat.S_ISFIFO(os.fstat(each).st_mode) for each in (1, 2))
            return self.is_with(os.getpgrp()) and os.isatty(0) and not is_piped
        return False

    def give_to(self, group: int) -> None:
        if self._descriptor is not None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # or SIGTTOU stops us
            with contextlib.suppress(OSError):
                os.tcsetpgrp(self._descriptor, group)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
