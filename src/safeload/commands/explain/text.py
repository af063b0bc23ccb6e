"""The words of `safeload explain`: under 30 lines for a crash, and one for a healthy program."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ... import catalog
from ...advice.packages import package_of
from ...advice.problems import without_a_fix
from ...base import files
from ...base.results import Conflict
from ...base.text import listed, plural
from ...catalog import installers
from ...catalog.packages import module_holding
from ...engine.stacks import NativeFrame, PythonFrame, Stack
from ...system import headers, loader
from .evidence import Crash, Python, chain_of, is_by_python, is_import

_MAX_CRASHES, _MAX_PROBLEMS, _MAX_FRAMES = 4, 3, 14
_GUARDS_FILE = re.compile(r"[/\\]safeload[/\\](guarding|steps|engine|system)[/\\]")
_MAX_CYCLE = 8  # frames in one round of a recursion

Row = tuple[str, str]  # a place, and what is there


def describe(pythons: Sequence[Python], ending: str | None, gap: str | None) -> Iterator[str]:
    """Yield the lines on a whole program. `ending` is None if the command's status was 0."""
    alike: dict[object, list[tuple[Crash, Python]]] = {}
    for python in pythons:
        for crash in python.crashes:
            key = crash.ending, crash.phase, crash.library, tuple(_rows(crash.stack))
            alike.setdefault(key, []).append((crash, python))
    problems = list(dict.fromkeys(each for python in pythons for each in python.problems))
    # A warning of the rules of `conflicts` is common in a healthy program.
    is_troubled = ending or alike
    shown = [
        each
        for each in problems
        if is_troubled or each.severity == "error" or each.kind == "load-failed"
    ]

    # A process that waits in Python code says the least.
    for group in sorted(alike.values(), key=lambda group: group[0][0].library is None)[
        :_MAX_CRASHES
    ]:
        yield from _describe_crash(
            *group[0], len(group) - 1, has_other_fix=any(each.severity != "note" for each in shown)
        )
    if len(alike) > _MAX_CRASHES:
        yield f"safeload: --report lists {len(alike) - _MAX_CRASHES} more"
    if not alike:
        yield _headline(pythons, ending, bool(shown))
    for problem in shown[:_MAX_PROBLEMS]:
        yield from _describe_problem(
            problem, "Earlier, " if alike and problem.kind == "load-failed" else ""
        )
    if shown[_MAX_PROBLEMS:]:
        yield f"  --report lists {plural(len(shown) - _MAX_PROBLEMS, 'more problem')}"
    if alike and gap:
        remedy = f". To get them: {installers.add('pystack')}" if "not installed" in gap else ""
        yield f"safeload: there are no native frames, since {gap}{remedy}"


def _headline(pythons: Sequence[Python], ending: str | None, has_problems: bool) -> str:
    start = f"safeload: the command {ending or 'succeeded'}"
    if not pythons:
        return f"{start}. No Python 3.10 or later was seen, or it was started with -I, -E or -S"
    if has_problems:
        return f"{start}. Nothing crashed, but:"
    return f"{start}. No crash and no failed load that matters, in {plural(len(pythons), 'Python')}"


def _describe_problem(problem: Conflict, start: str = "") -> Iterator[str]:
    yield f"  {start}{problem.message}"
    yield f"  Fix: {problem.remedy}."


# One crash


def _describe_crash(
    crash: Crash, python: Python, others: int, has_other_fix: bool
) -> Iterator[str]:
    when = "" if crash.is_hung else f" while {crash.phase}"
    more = f", like {others} more" if others else ""
    yield f"safeload: process {crash.pid} {crash.ending}{when}{more}"
    facts = [_location(crash), _loading_chain(crash, python), *_other_copies(crash, python)]
    yield from (f"  {fact}" for fact in (*facts, _other_threads(crash)) if fact)

    rows = _rows(crash.stack)
    if len(rows) > _MAX_FRAMES:
        rows[_MAX_FRAMES - 5 : -4] = [("...", f"{len(rows) - _MAX_FRAMES + 1} more frames")]
    width = min(max([len(place) for place, _ in rows], default=0), 50)
    yield from (f"    {place:{width}}  {detail}" for place, detail in rows)

    if crash.problem and crash.is_diagnosed:
        yield from _describe_problem(crash.problem)
    elif crash.problem:
        is_known = crash.problem.remedy != without_a_fix(crash.package)
        if is_known or (crash.package and not has_other_fix):
            yield f"  Fix: {crash.problem.remedy}."


def _location(crash: Crash) -> str | None:
    """Name the function, its library and package, and the Python code that has called it."""
    parts = []
    if library := crash.library:
        identity, package = files.identity(library), crash.package
        own = [
            each for each in crash.stack.in_libraries if files.identity(each.library) == identity
        ]
        function = f"{own[0].function}, " if own and own[0].symbol else ""
        file = f"{os.path.basename(library)} ({package.kind} {package})" if package else library
        parts.append(f"in {function}{file}")
    if caller := next(filter(_is_programs_own, crash.stack.python), None):
        parts.append(f"{'called from' if parts else 'at'} {_place(caller)} in {caller.function}")
    elif crash.stack.native and not crash.stack.python and crash.phase == "running":
        parts.append("on a thread that native code has started")
    return ", ".join(parts) or None


def _loading_chain(crash: Crash, python: Python) -> str | None:
    chain = chain_of(crash.library, python.loads_of(crash.pid)) if crash.library else []
    if not chain:
        return None
    askers = [_in_package(load.by) for load in chain if not is_by_python(load)]
    text = f"{os.path.basename(chain[0].tried)} was loaded"
    text += f" by {', by '.join(askers)}," if askers else ""
    owner = catalog.owner_of_path(chain[-1].tried)
    if is_import(chain[-1]):
        module = module_holding(owner.file) if owner else None
        return f"{text} for {f'import {module}' if module else 'an import'}"
    return f"{text} through ctypes or cffi" if is_by_python(chain[-1]) else text.rstrip(",")


def _in_package(path: str) -> str:
    owner = catalog.owner_of_path(path)
    return owner.file.relative.rpartition("site-packages/")[2] if owner else os.path.basename(path)


def _other_copies(crash: Crash, python: Python) -> Iterator[str]:
    """Name each other copy of a library on the stack. A wheel renames its copy with a hash."""

    def stem_of(path: str) -> str | None:
        binary = headers.try_read(path)
        name = loader.parse_name(binary.name) if binary else None
        return name.stems[-1] if name else None

    on_stack = {frame.library for frame in crash.stack.in_libraries}
    stems, identities = set(map(stem_of, on_stack)) - {None}, set(map(files.identity, on_stack))
    opened = {
        files.identity(each.tried): each.tried
        for each in python.loads_of(crash.pid)
        if each.is_open
    }
    copies = [
        path
        for identity, path in opened.items()
        if identity not in identities and stem_of(path) in stems
    ]
    for path in copies[:2]:
        package = package_of(path)
        yield f"another copy of lib{stem_of(path)} is loaded: {path}" + (
            f" ({package})" if package else ""
        )


def _other_threads(crash: Crash) -> str | None:
    places = Counter[str]()
    for stack in crash.other_threads:
        names = [os.path.basename(frame.library) for frame in stack.in_libraries]
        places.update((names or list(map(_place, stack.python)))[:1])
    counts = [f"{count} in {place}" for place, count in places.most_common(4)]
    return f"its other threads are {listed(counts)}" if counts else None


# A stack


def _rows(stack: Stack) -> list[Row]:
    """List the frames worth reading. Of a run in the runtimes, that is the outermost function."""
    rows: list[Row] = []
    called: NativeFrame | None = None
    for frame in stack.frames:
        if isinstance(frame, NativeFrame) and frame.is_runtime:
            called = frame if frame.symbol else called
            continue
        if isinstance(frame, PythonFrame):
            row = (_place(frame), frame.function) if _is_programs_own(frame) else None
        else:
            row = None if frame.is_pythons else (frame.function, os.path.basename(frame.library))
        if row and called:  # so the frames that start a thread are left out
            rows.append((called.function, os.path.basename(called.library)))
        if row:
            rows.append(row)
            called = None
    return _fold_recursion(rows)


def _fold_recursion(rows: list[Row]) -> list[Row]:
    """Keep one round of each cycle of frames that repeats."""
    folded: list[Row] = []
    start = 0
    while start < len(rows):
        for length in range(1, _MAX_CYCLE + 1):
            cycle, end = rows[start : start + length], start + length
            while rows[end : end + length] == cycle:
                end += length
            if end - start >= 3 * length:
                folded += [*cycle, ("...", "and so on" if cycle[0][0] == "?" else "in a recursion")]
                start = end
                break
        else:
            folded.append(rows[start])
            start += 1
    return folded


def _is_programs_own(frame: PythonFrame) -> bool:
    """Leave out the import system, and safeload's own guard."""
    return not frame.file.startswith("<frozen ") and not _GUARDS_FILE.search(frame.file)


def _place(frame: PythonFrame) -> str:
    folder, name = os.path.split(frame.file)
    return (
        f"{os.path.basename(folder)}/{name}:{frame.line}"
        if name == "__init__.py"
        else f"{name}:{frame.line}"
    )
