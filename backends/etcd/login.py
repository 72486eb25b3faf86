"""The user and the password, from the URL or from etcdctl's variables."""

import os

import attrs

from discovery.backend import ConfigError


@attrs.frozen
class Login:
    user: str
    password: str = attrs.field(repr=False)


def find_login(user: str | None, password: str | None) -> Login | None:
    if password is None:
        password = os.environ.get("ETCDCTL_PASSWORD") or None
    if user is None and (user := os.environ.get("ETCDCTL_USER")) and password is None:
        user, colon, rest = user.partition(":")
        password = rest if colon else None
    if not user:
        return None
    if password is None:
        raise ConfigError("etcd has a user but no password: write user:password@host in the URL")
    return Login(user, password)
