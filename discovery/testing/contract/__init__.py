"""The tests that every backend must pass, as a base class for pytest. See docs/backends.md."""

from ._base import Operator
from ._keys import KeysContract
from ._locks import LocksContract
from ._registration import RegistrationContract
from ._transactions import TransactionsContract
from ._watching import WatchingContract

__all__ = ["BackendContract", "Operator"]


class BackendContract(
    WatchingContract, KeysContract, RegistrationContract, LocksContract, TransactionsContract
):
    """The pytest tests that every backend must pass.

    Subclass it under a name that starts with `Test`, and give the subclass a fixture `registry`
    that returns an `Operator`. Tests of a capability that the backend does not claim are skipped.
    """


Operator.__module__ = __name__
