"""Keeping this process's instances in the registry.

`Registration` and `Registrar` change the `DesiredState` on the application's threads. The
`Reconciler`'s thread compares that with the registry, and makes all the requests.
"""

from .check import Check
from .host import as_advertised
from .manager import RegistrationManager
from .registrar import Registrar
from .registration import Registration, advertised, register

__all__ = [
    "Check",
    "Registrar",
    "Registration",
    "RegistrationManager",
    "advertised",
    "as_advertised",
    "register",
]
