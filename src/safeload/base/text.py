"""Helpers for text: safe display, pieces of messages, and version numbers.

Every load imports this module, and so does a child that probes an import. What only an error
message needs is therefore imported inside its function.
"""

import sys
from collections.abc import Iterable

from .shadows import StandardLibraryFirst


def printable(text: str) -> str:
    """Escape control characters and undecodable bytes. The result is one line."""
    if text.isprintable():
        return text
    return "".join(map(_escape, text))


def printable_lines(lines: list[str]) -> str:
    """Join lines, and escape any line break inside one of them."""
    return "\n".join(map(printable, lines))


def text_of(value: object) -> str:
    """Return `str(value)` for another program's object, whose `__str__` may raise."""
    try:
        return str(value)
    except Exception:
        return "<unprintable>"


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    if "\udc80" <= character <= "\udcff":  # a byte that was not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1]  # a codec would have to be imported


def plural(count: int, noun: str) -> str:
    """Return "1 file" or "2 files"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(words: Iterable[object]) -> str:
    """Return "a", "a and b", or "a, b and c"."""
    *others, last = map(str, words)
    return f"{', '.join(others)} and {last}" if others else last


def one_line(text: str, limit: int = 1000) -> str:
    """Shorten another program's text for a sentence."""
    return " ".join(text.split())[:limit].rstrip(".")


def near_name(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is probably a misspelling of."""
    with StandardLibraryFirst():
        import difflib

    by_lower_case = {each.lower(): each for each in known if each != name}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.8)
    return by_lower_case[close[0]] if close else None


def shell_command(*words: str) -> str:
    """Join words into a command line that this system's shell reads back as those words."""
    if sys.platform == "win32":
        with StandardLibraryFirst():
            import subprocess  # on Linux this would load extension modules into the host

        # list2cmdline quotes for the program, and not for cmd, to which "<" is a redirection.
        quoted = [subprocess.list2cmdline([word]) for word in words]
        is_bare = [each[0] != '"' and not set("<>&|^(),;").isdisjoint(each) for each in quoted]
        return " ".join(
            f'"{each}"' if bare else each for each, bare in zip(quoted, is_bare, strict=True)
        )
    with StandardLibraryFirst():
        import shlex

    return shlex.join(words)


def numbers_in(text: str) -> tuple[int, ...]:
    """Return the numbers in a text, such as (12, 10) for "cuda-12.10". They sort by version."""
    digits = "".join([character if "0" <= character <= "9" else " " for character in text])
    return tuple(map(int, digits.split()))


def describe_exception(error: BaseException) -> str:
    """Return an exception's type and text."""
    return f"{type(error).__name__}: {text_of(error)}"
