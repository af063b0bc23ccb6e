"""Text for people: escaping, suggestions, and the `safeload` logger."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_said: set[str] = set()


def printable(text: str) -> str:
    """`text` on one line, with control characters and undecodable bytes escaped."""
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    if "\udc80" <= character <= "\udcff":  # a byte that was not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def near_name(name: str, known: Iterable[str]) -> str | None:
    import difflib

    by_lower = {each.lower(): each for each in known if each != name}
    close = difflib.get_close_matches(name.lower(), by_lower, 1, 0.75)
    return by_lower[close[0]] if close else None


def inform(message: str) -> None:
    # If nobody has imported logging, nobody has asked it for INFO records.
    if "logging" in sys.modules:
        import logging

        logging.getLogger("safeload").info("%s", printable(message))


def warn(message: str) -> None:
    import logging

    logging.getLogger("safeload").warning("%s", printable(message))


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)
