"""Running a command so that it cannot tell that it is wrapped, for `lock` and `register`."""

from .arguments import WrappingCommand
from .supervisor import Supervisor

__all__ = ["Supervisor", "WrappingCommand"]
