"""Starting the library's helper processes: the relay, and the one that registers gunicorn."""

from .launcher import Helper, Launcher, send_reply

__all__ = ["Helper", "Launcher", "send_reply"]
