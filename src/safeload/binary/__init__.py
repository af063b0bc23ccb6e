"""Readers for library files. They run no code, and answer any bad file with BadBinary."""

from .base import Binary, Binding
from .source import BadBinary

__all__ = ["BadBinary", "Binary", "Binding"]
