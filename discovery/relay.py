"""Running a host's relay, and reading its status. See docs/sharing.md."""

from ._client import open_relay as _open_relay
from ._connection import registry_urls as _registry_urls
from ._model import ConfigError as _ConfigError
from ._model import export as _export
from ._relay import RelayStatus, SharedWatch, status, statuses


def run(url: str | None = None, **options: object) -> None:
    """Run the relay for clients with this URL and these options, until interrupted.

    It takes over from a relay that a worker has started. If another relay that was started this way
    is already running, it raises `Refused`.
    """
    if len(urls := _registry_urls(url)) > 1:
        raise _ConfigError("a relay serves one registry: run one for each, with that one's URL")
    _open_relay(urls[0], options, None).run()


__all__ = ["RelayStatus", "SharedWatch", "run", "status", "statuses"]
_export(__name__)
