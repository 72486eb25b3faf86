"""Registry URLs: `backend[+transport]://[user:password@]host[:port][,host...][?option=value]`."""

import re
from collections.abc import Collection, Mapping
from urllib.parse import unquote

import attrs

from .._model import ConfigError, join_address, split_address, unquoted

_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9_.-]*)(?:\+([A-Za-z]+))?://")
_OPTION = re.compile(r"[?;,# ]([a-z_]+)=")


@attrs.frozen
class Endpoint:
    """One server. With the transport `unix`, `host` is the path of a socket."""

    host: str
    port: int
    transport: str = "http"

    def __str__(self) -> str:
        return join_address(self.host, self.port) if self.port else self.host


@attrs.frozen
class Url:
    backend: str
    transport: str | None
    hosts: str
    username: str | None
    password: str | None = attrs.field(repr=False)
    query: Mapping[str, str] = attrs.field(repr=False)
    swallowed: Mapping[str, Collection[str]] = attrs.field(factory=dict, repr=False, eq=False)
    """For each option, what looks like the names of other options inside its value."""


def parse_url(text: str) -> Url:
    """Take a URL apart. No error quotes a part of it that could be a secret."""
    text = unquoted(text) if isinstance(text, str) else ""
    if text.startswith(("'", '"', "\u201c", "\u2018", "$", "{{")):
        raise ConfigError(
            f"the registry URL starts with {text[0]!r}: remove the quote or the placeholder"
        )
    scheme = _SCHEME.match(text)
    if not scheme:
        raise ConfigError(
            "the registry URL has no scheme: write it as etcd://host:2379, consul://host:8500"
            " or memory://"
        )
    rest, _, query = text[scheme.end() :].strip().partition("?")
    if "@" in query.partition("=")[0] or ("@" in query and "@" not in rest and _is_cut_login(rest)):
        raise ConfigError("the password in the registry URL has a '?': write it as %3F")
    is_path = rest.startswith("/") and ":" not in rest.partition("@")[0]  # which may have an '@'
    if not is_path and rest.count("@") > 1 and re.search(r"@[^@]*,[^@]*@", rest):
        raise ConfigError(
            "give user:password@ once in the registry URL, before the first host, and write an"
            " '@' in the password as %40"
        )
    login, at, hosts = ("", "", rest) if is_path else rest.rpartition("@")
    if at and (inner := _SCHEME.match(login)):  # etcd://https://user:password@host
        login, hosts = login[inner.end() :], inner.group() + hosts
    username, _, password = login.partition(":")
    if re.search(r"\$\{\w+\}", login):
        raise ConfigError("the login in the registry URL has a placeholder that was not filled in")
    options = _parse_query(query)
    return Url(
        backend=scheme[1].lower(),
        transport=scheme[2] and scheme[2].lower(),
        hosts=hosts if hosts.strip(" ,/") else "",
        username=unquote(username) or None,
        password=unquote(password) or None,
        query={name: unquote(value) for name, value in options.items()},
        swallowed={name: _OPTION.findall(value.lower()) for name, value in options.items()},
    )


def _parse_query(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, map(str.strip, query.split("&"))):
        name, equals, value = map(str.strip, pair.partition("="))
        name = unquote(name).lower()
        if not equals:  # it may be a part of a secret, so it is not quoted
            raise ConfigError("an option in the registry URL has no value: write name=value")
        if value and options.get(name, "") not in ("", value):
            raise ConfigError(f"the registry URL gives {name}= twice, with different values")
        options[name] = value or options.get(name, "")
    return options


def _is_cut_login(rest: str) -> bool:
    """Whether the text before a `?` is a login that the `?` cut short, and not a host list."""
    return ":" in rest and not re.search(r"(:[0-9]+|\])/?$|^/", rest)


def parse_endpoints(
    hosts: str,
    backend: str,
    transport: str | None,
    default_port: int,
    default_transport: str = "http",
) -> tuple[Endpoint, ...]:
    """Read a comma-separated list in which each host may repeat a scheme."""
    endpoints = []
    if default_transport == "http" and re.search(r"\bhttps://", hosts, re.IGNORECASE):
        default_transport = "https"  # the same secret must not go in clear to the next host
    for item in filter(None, map(str.strip, hosts.split(","))):
        own = transport
        if scheme := _SCHEME.match(item):
            name = scheme[1].lower()
            own = (scheme[2] or transport or default_transport).lower() if name == backend else name
            item = item[scheme.end() :]
            if own not in ("http", "https", "unix"):
                raise ConfigError(
                    f"{name}:// cannot be an endpoint of {backend}://. Separate the URLs of several"
                    " registries with a space."
                )
            if transport and own != transport:
                raise ConfigError(f"the endpoint {own}://{item} contradicts {backend}+{transport}")
        own = own or default_transport
        if own == "unix":
            endpoints.append(Endpoint(unquote(item), 0, own))
            continue
        address, _, path = item.partition("/")
        if path.strip("/"):
            raise ConfigError(f"the endpoint {address} is followed by a path: give only host:port")
        try:
            host, port = split_address(address, default_port)
        except ConfigError:
            # The text may be a user:password whose "@host" is missing, so it is not quoted whole.
            raise ConfigError(
                f"endpoint {len(endpoints) + 1} of the registry URL, which starts with"
                f" {address.partition(':')[0]!r}, is not host:port with a port from 1 to 65535."
                " Separate endpoints with commas, and write IPv6 in brackets, as [::1]:2379."
            ) from None
        endpoints.append(Endpoint(host.lower(), port, own))
    return tuple(dict.fromkeys(endpoints))
