"""`file:///path/services.json`: services in a JSON file, for laptops and mounted ConfigMaps."""

from .backend import FileBackend

__all__ = ["FileBackend"]
