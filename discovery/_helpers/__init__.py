"""Starting the library's helper processes: the relay, and the one that registers gunicorn."""

from .launcher import NO_SIGPIPE, Helper, Launcher, send_reply

__all__ = ["NO_SIGPIPE", "Helper", "Launcher", "send_reply"]
