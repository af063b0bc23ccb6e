"""Modules that are imported on first use."""

import sys


class LazyModule:
    """Stands in for a module, and imports the module when an attribute is first read.

    `importlib.util.LazyLoader` is slower to import, and not thread-safe before Python 3.12.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        __import__(self._name)
        return getattr(sys.modules[self._name], attribute)
