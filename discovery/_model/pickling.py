"""Opening pickles from releases whose classes had fewer fields."""

from typing import Any

import attrs


class Pickled:
    """A base for frozen attrs classes that are declared with `getstate_setstate=False`."""

    __slots__ = ()

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in _fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for field in _fields(self):
            object.__setattr__(self, field.name, state.get(field.name, field.default))


def _fields(value: Any) -> Any:
    return attrs.fields(type(value))
