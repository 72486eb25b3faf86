"""The module names under which classes appear in tracebacks, reprs and pickles."""

import inspect
import sys

from . import errors, instance, member, snapshot, status

# Pickles from 0.1.0 name the private modules that their classes were in at the time.
for _module in (errors, instance, member, snapshot, status):
    sys.modules["discovery._" + _module.__name__.rpartition(".")[2]] = _module


def export(module_name: str) -> None:
    """Set `__module__` to this public module for the classes and functions in its `__all__`."""
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            origin = value.__module__
            # `discovery` wins over another public module that offers the same class.
            if "._" in origin or (module_name == "discovery" and origin.startswith("discovery.")):
                value.__module__ = module_name
