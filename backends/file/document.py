"""The file's format. docs/file.md describes it."""

import json
from typing import Any

import attrs

from discovery import Instance
from discovery.toolkit import split_address

Services = dict[str, dict[str, Instance]]  # by name, and then by id

_FIELDS = ("address", *attrs.fields_dict(Instance))


def parse(data: bytes) -> Services:
    """Parse the file's contents. Raises `ValueError`, which says where the first mistake is."""
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError('it must be an object, such as {"api": ["10.0.0.5:80"]}')
    services: Services = {}
    for name, items in document.items():
        name, items = name.strip(), [] if items is None else items
        if name in services:
            raise ValueError(f"the key {name!r} appears twice in one object")
        if not isinstance(items, list):
            raise ValueError(f'{name!r} must have a list, such as ["10.0.0.5:80"]')
        instances = services[name] = {}
        for number, item in enumerate(items, 1):
            try:
                if item is None:  # a template may write null for a disabled instance
                    continue
                instance = _instance(name, item)
                if instances.setdefault(instance.id, instance) != instance:
                    raise ValueError(f"another instance has the id {instance.id!r}")
            except ValueError as error:
                raise ValueError(f"instance {number} of {name!r}: {error}") from None
    return services


def _instance(name: str, item: object) -> Instance:
    if isinstance(item, str):
        item = {"address": item}
    if not isinstance(item, dict):
        raise ValueError('it must be "host:port" or an object')
    fields = {key: value for key, value in item.items() if value is not None}
    for unknown in sorted(item.keys() - _FIELDS):
        raise ValueError(f"there is no field {unknown!r}. It takes {', '.join(_FIELDS)}.")
    implied: dict[str, Any] = {"name": name}
    if "address" in fields:
        implied["host"], implied["port"] = split_address(str(fields.pop("address")))
    if not {"host", "port"} <= {*fields, *implied}:
        raise ValueError("it needs a host and a port, or an address")
    instance = Instance(**implied | fields)
    for field, value in implied.items():
        if getattr(instance, field) != value:
            raise ValueError(f"its {field} is given as both {value!r} and {fields[field]!r}")
    return instance


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, and refuse a repeated key, which would otherwise silently drop instances."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object")
        result[key] = value
    return result
