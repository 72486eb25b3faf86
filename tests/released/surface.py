"""Describes the public names, signatures and flags. Run as a program, it prints them as JSON."""

import enum
import importlib
import inspect
import json

import discovery
from discovery._cli import main

OWN = ("backend", "relay", "testing", "testing.contract", "toolkit")
CONTRIB = ("django", "flask", "grpc", "gunicorn", "httpx", "prometheus", "requests")
MODULES = [
    "discovery",
    *(f"discovery.{name}" for name in OWN),
    *(f"discovery.contrib.{name}" for name in CONTRIB),
]
# Only the library makes these, so their constructors are not public.
HANDLES = {
    "Attempt",
    "Election",
    "Lock",
    "Registrar",
    "Registration",
    "ServiceWatcher",
    "Session",
    "Subscription",
    "Watcher",
}
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__len__", "__getitem__"}


def parameters(function):
    """Each as [name, kind, default]. A required one has no default."""
    return [
        [each.name, each.kind.name] + ([] if each.default is each.empty else [repr(each.default)])
        for each in inspect.signature(function).parameters.values()
    ]


def ours(kind):
    return kind.__module__.split(".")[0] == "discovery"


def describe_class(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if not base.__name__.startswith("_")]
    yield path, {"bases": bases, "abstract": sorted(getattr(kind, "__abstractmethods__", ()))}
    if issubclass(kind, enum.Enum):
        yield from ((f"{path}.{each.name}", {"value": each.value}) for each in kind)
    elif not issubclass(kind, Exception):
        if kind.__name__ not in HANDLES:
            yield f"{path}()", {"parameters": parameters(kind)}
        for name in {name for base in filter(ours, kind.__mro__) for name in vars(base)}:
            if not name.startswith("_") or name in PROTOCOLS:
                member = getattr(kind, name)
                routine = inspect.isfunction(member) or inspect.ismethod(member)
                yield f"{path}.{name}", {"parameters": parameters(member)} if routine else {}


def describe_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value) and ours(value):
                yield from describe_class(path, value)
            else:
                yield path, {"parameters": parameters(value)} if inspect.isfunction(value) else {}
    with discovery.Client("memory://") as client:  # some attributes are made by a constructor
        for made in (client.watch_service("a"), discovery.Check(bool)):
            for name in vars(made):
                if not name.startswith("_"):
                    yield f"discovery.{type(made).__name__}.{name}", {}


def describe_commands():
    for name, command in {"": main, **main.commands}.items():
        arguments = 0
        for each in command.params:
            is_option = each.param_type_name == "option"
            arguments += not is_option
            shape = {"required": each.required, "nargs": each.nargs, "multiple": each.multiple}
            shape["flag"] = getattr(each, "is_flag", False)
            shape["choices"] = sorted(getattr(each.type, "choices", ()))
            shape["default"] = each.default if type(each.default) in (int, float, str) else None
            for spelling in each.opts if is_option else [f"argument {arguments}"]:
                yield " ".join(filter(None, ["$ discovery", name, spelling])), shape


def describe():
    return dict(sorted([*describe_names(), *describe_commands()], key=lambda item: item[0]))


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(shape)}" for name, shape in describe().items())
    print("{\n" + ",\n".join(rows) + "\n}")
