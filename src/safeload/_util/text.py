"""Text that is safe to show on a terminal or in a log."""


def printable(text: str) -> str:
    """Escape control characters and undecodable bytes. The result is one line."""
    if text.isprintable():
        return text
    return "".join(map(_escape, text))


def printable_lines(lines: list[str]) -> str:
    """Join lines, so that no line break but these remains."""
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
