"""Pieces of the sentences in error messages. A healthy load does not import this."""

import sys
from collections.abc import Iterable


def plural(count: int, noun: str) -> str:
    """Return "1 file" or "2 files"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def near_name(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is probably a misspelling of."""
    import difflib

    by_lower_case = {each.lower(): each for each in known if each != name}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[close[0]] if close else None


def shell_command(*words: str) -> str:
    """Join words into a command line that this system's shell reads back as those words."""
    if sys.platform == "win32":
        import subprocess  # on Linux this would load extension modules into the host

        return subprocess.list2cmdline(words)
    import shlex

    return shlex.join(words)
