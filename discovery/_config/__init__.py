"""A client's URL and options, and which of this host's addresses it advertises."""

from .advertise import Address, as_address, choose_address, is_wildcard
from .settings import Settings, is_common, parse_share, resolve_settings, takes_option
from .url import Endpoint, parse_endpoints, parse_url

__all__ = [
    "Address",
    "Endpoint",
    "Settings",
    "as_address",
    "choose_address",
    "is_common",
    "is_wildcard",
    "parse_endpoints",
    "parse_share",
    "parse_url",
    "resolve_settings",
    "takes_option",
]
