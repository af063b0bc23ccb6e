"""Replaces functions, and puts them back."""

from __future__ import annotations

import ctypes
import functools
import gc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_type_modified = ctypes.pythonapi.PyType_Modified


class Patches:
    """The functions that have been replaced."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object, object]] = []  # owner, name, old, new
        self._is_undone = False

    def wrap(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        """Have a function, if it exists, call `replacement(original, *its own arguments)`."""
        original = getattr(owner, name, None)
        if original is None or self._is_undone:
            return

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._is_undone:  # other code has kept a reference
                return original(*arguments, **keywords)
            return replacement(original, *arguments, **keywords)

        self.replace(owner, name, wrapper)

    def replace(self, owner: object, name: str, function: object) -> None:
        """Put a function in the place of another."""
        self._replaced.append((owner, name, getattr(owner, name), function))
        _set(owner, name, function)

    def undo(self) -> None:
        """Put back each function, unless other code has replaced it again since."""
        self._is_undone = True
        while self._replaced:
            owner, name, original, wrapper = self._replaced.pop()
            if getattr(owner, name) is wrapper:
                _set(owner, name, original)


def _set(owner: object, name: str, value: object) -> None:
    if not isinstance(owner, type):
        setattr(owner, name, value)
        return
    # A type that is written in C refuses `setattr`, so this changes its dictionary.
    (dictionary,) = gc.get_referents(vars(owner))
    dictionary[name] = value
    _type_modified(ctypes.py_object(owner))
