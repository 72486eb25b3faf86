"""etcd's keys are bytes. Ours are text, with surrogate escapes for what is not UTF-8."""

from discovery.backend import ConfigError


def to_text(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def to_bytes(key: str) -> bytes:
    try:
        return key.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise ConfigError(f"{key!r} is not valid text, so it cannot be an etcd key") from None


def key_range(prefix: str) -> tuple[bytes, bytes]:
    """The half-open range of the keys with a prefix. To etcd, a zero byte means "no bound"."""
    start = to_bytes(prefix)
    stem = start.rstrip(b"\xff")
    end = stem[:-1] + bytes([stem[-1] + 1]) if stem else b"\0"
    return start or b"\0", end
