"""Runs the command of `lock` or `register`, so that it cannot tell that it is wrapped.

In this package, "the wrapper" is the `discovery` process, and "the command" is its child.
"""

from .arguments import WrappingCommand
from .supervisor import Supervisor

__all__ = ["Supervisor", "WrappingCommand"]
