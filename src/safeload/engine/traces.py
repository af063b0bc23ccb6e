"""What a step has left behind in a child, and whether that child can be used again.

A watched library cannot have left anything outside the child. For other code, the rules here guess
whether it has left a file, a lock or a socket that the host will want.

Each value here comes from a child, so its shape is checked before it is read.
"""

from __future__ import annotations

import os
from collections.abc import Collection

from ..base.causes import Unusable
from ..parent import Step
from ..system import headers

_HAZARDOUS_EFFECTS = ("floating-point", "signals", "working-directory", "descriptors")
# A library that keeps a pid file needs one of these, to remove the file or to test its process.
_PID_FILE_CALLS = frozenset(
    {"unlink", "unlinkat", "remove", "rmdir", "kill", "shm_unlink", "sem_unlink"}
    | {"_unlink", "DeleteFileA", "DeleteFileW"}
)
_VERBS_WITH_EFFECTS = ("open", "open_as", "import")


def effects_of(step: Step, value: object) -> list[str]:
    """List the effects that an open or an import has reported."""
    match value:
        case [list(effects), *_] if step[0] in _VERBS_WITH_EFFECTS:
            return [effect for effect in effects if isinstance(effect, str)]
    return []


def hazards_among(effects: Collection[object]) -> tuple[str, ...]:
    """Pick out the effects that are hazards."""
    return tuple([name for name in _HAZARDOUS_EFFECTS if name in effects])


def added_by(value: object) -> list[str]:
    """List the files that an open has brought in. The first is the one that was asked for."""
    match value:
        case [_, bytes(names)]:
            return split_names(names)
    return []


def split_names(names: bytes) -> list[str]:
    """Take apart a list of names, which travels with NULs between them."""
    return os.fsdecode(names).split("\0") if names else []


def spoils_child(step: Step, value: object) -> bool:
    """Say whether a step changed the process, or may have made a file that the host will want."""
    verb, effects = step[0], effects_of(step, value)
    if verb in ("unpickle", "check"):  # the caller's code may have changed anything
        return True
    if verb == "import":
        return bool(effects) or outcome_of_import(value) != "imported"
    if verb == "open_as" and not hazards_among(effects):
        # One child serves a whole start-up, so a library that only writes a log must not end it.
        return bool(effects) and any(map(_may_keep_pid_file, added_by(value)))
    return bool(effects)


def outcome_of_import(value: object) -> object:
    """Return "imported", "absent" or "raised"."""
    match value:
        case [_, outcome, *_]:
            return outcome
    return None


def changes_footprint(step: Step, is_watched: bool, before: object, after: object) -> bool:
    """Compare the counts of descriptors and libraries around a step."""
    if (not is_watched or step[0] == "import") and keeps_descriptor(before, after):
        return True
    match before, after:
        case [_, *counts_before], [_, *counts_after]:
            return step[0] == "health" and counts_after != counts_before  # only a load adds any
    return True


def keeps_descriptor(before: object, after: object) -> bool:
    """Say whether the later of two footprints has a new descriptor, which may be a lock."""
    match before, after:
        case [count_before, *_], [count_after, *_]:
            return bool(count_after != count_before)
    return True


def _may_keep_pid_file(path: str) -> bool:
    try:
        return any(symbol in _PID_FILE_CALLS for _, symbol in headers.read(path).imports())
    except Unusable:
        return True
