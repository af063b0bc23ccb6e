"""Immutable records. Importing `dataclasses` would take about as long as a whole probe."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        """Do nothing. The real decorator is only for type checkers, and is new in Python 3.11."""
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Record:
    """A frozen dataclass in all but name.

    A subclass's annotations are its fields, after those that it inherits.
    A class attribute of the same name is the field's default.
    """

    if TYPE_CHECKING:  # hidden, or `typing.get_type_hints` would list these as fields
        _fields: ClassVar[tuple[str, ...]]
        _allowed: ClassVar[frozenset[str]]
        _required: ClassVar[frozenset[str]]
        _positional_counts: ClassVar[range]
    else:
        _fields = ()

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(dict.fromkeys([*cls._fields, *cls.__annotations__]))
        cls._allowed = frozenset(cls._fields)
        cls._required = frozenset([name for name in cls._fields if not hasattr(cls, name)])
        last_required = max(map(cls._fields.index, cls._required), default=-1)
        cls._positional_counts = range(last_required + 1, len(cls._fields) + 1)

    def __init__(self, /, *values: object, **named: object) -> None:
        given = self.__dict__
        given.update(zip(self._fields, values, strict=False), **named)
        if not named and len(values) in self._positional_counts:
            return  # the usual case, which needs no further check
        is_each_used_once = len(given) == len(values) + len(named)
        if not (is_each_used_once and self._required <= given.keys() <= self._allowed):
            fields = [name if name in self._required else f"{name}=..." for name in self._fields]
            raise TypeError(f"the arguments do not fit {type(self).__name__}({', '.join(fields)})")

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._fields)
        return f"{type(self).__name__}({fields})"

    def _values(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self._fields])

    def _replace(self, **changes: object) -> Self:
        """Return a copy with some fields changed."""
        return type(self)(**self.__dict__ | changes)
