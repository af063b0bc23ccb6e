"""The words of `safeload explain`: under 30 lines for a crash, and one for a healthy program."""

from __future__ import annotations

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ... import catalog
from ...advice.packages import package_of
from ...advice.rendering import Renderer
from ...base import files
from ...base.problems import Problem
from ...base.text import listed, plural
from ...catalog import installers
from ...catalog.packages import module_holding
from ...system import headers, loader
from ...tracing import NO_PYSTACK
from ...tracing.stacks import NativeFrame, PythonFrame, Stack
from .evidence import Crash, Load, Python, chain_of, with_dependencies
from .watch import Watch

_MAX_PROBLEMS, _MAX_FRAMES = 5, 14
_GUARDS_FILE = re.compile(r"[/\\]safeload[/\\](guarding|steps|engine|system)[/\\]")
_MAX_CYCLE = 8  # frames in one round of a recursion

Row = tuple[str, str]  # a place, and what is there


def kind_of(crash: Crash) -> object:
    """Return what the crashes that are told as one have in common."""
    return crash.ending, crash.phase, crash.library, tuple(_rows(crash.stack))


def describe_crash(crash: Crash, python: Python) -> Iterator[str]:
    """Yield what the stack shows."""
    yield _headline(crash)
    loads = python.loads(crash.pid) if crash.library else []
    if crash.running_load:
        running = replace(crash.running_load, path=crash.running_load.tried)
        direct = [*[each for each in loads if each.is_direct], running]
        loads = with_dependencies(direct, crash.libraries, python.executable)
    facts = [_location(crash), _loading_chain(crash, loads), *_other_copies(crash)]
    yield from (f"  {fact}" for fact in (*facts, _other_threads(crash)) if fact)

    rows = _rows(crash.stack)
    if len(rows) > _MAX_FRAMES:
        rows[_MAX_FRAMES - 5 : -4] = [("...", f"{len(rows) - _MAX_FRAMES + 1} more frames")]
    width = min(max([len(place) for place, _ in rows], default=0), 50)
    yield from (f"    {place:{width}}  {detail}" for place, detail in rows)


def describe_repetition(crash: Crash, first_pid: int) -> str:
    """Return the one line for a crash that is like an earlier one."""
    return f"{_headline(crash)}, like process {first_pid}"


def _headline(crash: Crash) -> str:
    phase = "" if crash.is_stuck else f" while {crash.phase}"
    return about_process(crash.pid, crash.time, crash.ending + phase)


def about_process(pid: int, when: float, words: str) -> str:
    """Return the line that starts a message about one process."""
    return f"safeload: {time.strftime('%H:%M:%S', time.localtime(when))} process {pid} {words}"


def renderer_for(python: Python | None) -> Renderer:
    """Return the renderer for words about a Python's environment."""
    executable = python.executable if python else ""
    return Renderer.for_output(
        sys.stderr, os.path.dirname(os.path.dirname(executable)) or sys.prefix
    )


def describe_problems(
    problems: Sequence[Problem], renderer: Renderer, is_crash: bool
) -> Iterator[str]:
    """Yield the first few problems, the worst first."""
    problems = sorted(problems, key=lambda problem: problem.rank)
    for problem in problems[:_MAX_PROBLEMS]:
        start = "  Earlier, " if is_crash and problem.kind == "load-failed" else "  "
        yield from renderer.problem(problem, start)
    if problems[_MAX_PROBLEMS:]:
        yield f"  --report lists {plural(len(problems) - _MAX_PROBLEMS, 'more problem')}"


def describe_gap(gap: str) -> list[str]:
    """Say why a stack has no native frames."""
    lines = [f"safeload: there are no native frames, since {gap}"]
    if gap == NO_PYSTACK:
        lines.append(f"  To get them: {installers.add('pystack')}")
    return lines


def final_headline(watch: Watch, ending: str | None, has_more: bool) -> str:
    """Sum up a program in which nothing has crashed. `ending` is None if its status was 0."""
    start = f"safeload: the command {ending or 'succeeded'}"
    if not watch.pythons:
        return f"{start}. No Python 3.10 or later was seen, or it was started with -I, -E or -S"
    seen = f"{start}, and no Python process crashed"
    if has_more:
        return f"{seen}. This was seen:"
    return f"{seen}. Loads cannot be seen on this system" if watch.lacks_loads else seen


# The facts on one crash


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


def _loading_chain(crash: Crash, loads: list[Load]) -> str | None:
    chain = chain_of(crash.library, loads) if crash.library else []
    if not chain:
        return None
    askers = [_in_package(load.by) for load in chain if not load.is_by_python]
    text = f"{os.path.basename(chain[0].tried)} was loaded"
    text += f" by {', by '.join(askers)}," if askers else ""
    owner = catalog.owner_of_path(chain[-1].tried)
    if chain[-1].is_import:
        module = module_holding(owner.file) if owner else None
        return f"{text} for {f'import {module}' if module else 'an import'}"
    return f"{text} through ctypes or cffi" if chain[-1].is_by_python else text.rstrip(",")


def _in_package(path: str) -> str:
    owner = catalog.owner_of_path(path)
    return owner.file.relative.rpartition("site-packages/")[2] if owner else os.path.basename(path)


def _other_copies(crash: Crash) -> Iterator[str]:
    """Name each other copy of a library on the stack. A wheel renames its copy with a hash."""

    def stem_of(path: str) -> str | None:
        binary = headers.try_read(path)
        name = loader.parse_name(binary.name) if binary else None
        return name.stems[-1] if name else None

    on_stack = {frame.library for frame in crash.stack.in_libraries}
    stems, identities = set(map(stem_of, on_stack)) - {None}, set(map(files.identity, on_stack))
    copies = [
        path
        for path in (crash.libraries if stems else ())
        if files.identity(path) not in identities and stem_of(path) in stems
    ]
    for path in copies[:2]:
        package = package_of(path)
        yield f"another copy of lib{stem_of(path)} is loaded: {path}" + (
            f" ({package})" if package else ""
        )


def _other_threads(crash: Crash) -> str | None:
    places = Counter[str]()
    for stack in crash.other_stacks if crash.is_stuck else ():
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
