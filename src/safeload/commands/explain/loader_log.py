"""Reads the log that glibc's loader keeps under `LD_DEBUG=files,libs`.

Each line starts with a process's id, since a fork goes on writing to its parent's log. These lines
matter, in the order in which one `dlopen` writes them:

    file=NAME [0];  dynamically loaded by ASKER [0]     or "needed by", for a dependency
    trying file=PATH                                    each place that is searched for a bare name
    file=NAME [0];  generating link map                 the file was found
    calling init: PATH                                  a constructor, which may call `dlopen` too
    opening file=PATH [0]; direct_opencount=1           success; or else "destroying link map"

A `dlopen` that finds no file just stops. One for a loaded library has only the last line.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field

from ...base import files

_MAX_LOADS = 20_000
_MAX_BYTES = 1 << 20  # of a log on disk
_LINE = re.compile(
    r"^ *(?P<pid>\d+):\t *(?:"
    r"file=(?P<name>.*) \[\d+\];  (?P<how>dynamically loaded|needed) by (?P<asker>.*) \[\d+\]"
    r"|trying file=(?P<tried>.*)"
    r"|file=.* \[\d+\];  (?P<mapping>generating|destroying) link map"
    r"|calling init: (?P<initialised>.*)"
    r"|opening file=(?P<opened>.*) \[\d+\]; direct_opencount=\d+"
    r"|(?P<exit>calling fini:  \[0\])"
    r")$",
    re.MULTILINE,
)


@dataclass(eq=False)
class Load:
    """One request to the loader: a `dlopen`, or a dependency."""

    pid: int
    name: str
    by: str  # the file that asked
    is_direct: bool  # a `dlopen`
    tried: str  # the latest path at which the loader has looked
    is_found: bool = False
    is_open: bool = False
    dependencies: list[Load] = field(default_factory=list)  # all that a `dlopen` has brought in
    constructing: str | None = None  # the file of this `dlopen` whose constructor ran last

    @property
    def path(self) -> str | None:
        """The file, or None if the load has failed."""
        return self.tried if self.is_open else None

    @property
    def lacking(self) -> Load | None:
        """The dependency at which a `dlopen` has stopped, because no file was found for it."""
        last = self.dependencies[-1] if self.dependencies and not self.is_open else None
        return last if last and not last.is_found and not os.path.exists(last.tried) else None


class LoaderLog:
    """The loads of one Python and of its forks. `folder` is its working directory."""

    def __init__(self, path: str, folder: str) -> None:
        self.exiting: set[int] = set()  # the processes whose destructors have begun
        self._path, self._folder, self._offset = path, folder, 0
        self._loads: dict[tuple[int, str, str], Load] = {}  # a repeated load counts once
        self._latest: dict[int, Load] = {}
        self._unfinished: dict[int, list[Load]] = defaultdict(list)  # each `dlopen`, innermost last

    @property
    def loads(self) -> list[Load]:
        """Every load, in order."""
        return list(self._loads.values())

    def running_load(self, pid: int) -> Load | None:
        """Return the `dlopen` that a process is in the middle of."""
        return next((each for each in reversed(self._unfinished[pid]) if each.is_found), None)

    def read(self) -> None:
        """Take in the new lines. A long log is emptied, and the loader goes on appending to it."""
        try:
            with open(self._path, "rb") as file:
                file.seek(self._offset)
                data = file.read()
                if file.tell() > _MAX_BYTES:
                    os.truncate(self._path, 0)
                    self._offset = 0
                else:
                    data = data[: data.rfind(b"\n") + 1]
                    self._offset += len(data)
        except OSError:
            return
        for line in _LINE.finditer(os.fsdecode(data)):
            self._take(int(line["pid"]), line)

    def _take(self, pid: int, line: re.Match[str]) -> None:
        latest, unfinished = self._latest.get(pid), self._unfinished[pid]
        if line["name"] is not None:
            self._begin(pid, line["name"], line["asker"], line["how"] != "needed")
        elif line["tried"] and latest:
            latest.tried = self._absolute(pid, line["tried"])
        elif line["mapping"] == "generating" and latest:
            latest.is_found = True
        elif line["mapping"] == "destroying" and unfinished and not unfinished[-1].constructing:
            unfinished.pop()
        elif line["initialised"] and (running := self.running_load(pid)):
            running.constructing = self._absolute(pid, line["initialised"])
        elif line["opened"]:
            self._finish(unfinished, self._absolute(pid, line["opened"]))
        elif line["exit"]:
            self.exiting.add(pid)

    def _begin(self, pid: int, name: str, asker: str, is_direct: bool) -> None:
        load = Load(pid, name, self._absolute(pid, asker), is_direct, self._absolute(pid, name))
        unfinished = self._unfinished[pid]
        if is_direct:
            while unfinished and not unfinished[-1].constructing:  # so that one has failed
                unfinished.pop()
            unfinished.append(load)
        elif unfinished:
            unfinished[-1].dependencies.append(load)
        else:
            load.is_open = True  # the program itself needs it
        self._latest[pid] = load
        if self._loads.pop((pid, name, load.by), None) or len(self._loads) < _MAX_LOADS:
            self._loads[pid, name, load.by] = load

    def _finish(self, unfinished: list[Load], path: str) -> None:
        """Mark the `dlopen` that has opened a path. Any that began after it have failed."""
        identity = files.identity(path)
        for index, load in reversed(list(enumerate(unfinished))):
            if load.tried == path or (identity and files.identity(load.tried) == identity):
                for each in (load, *load.dependencies):
                    each.is_open = True
                del unfinished[index:]
                return

    def _absolute(self, pid: int, path: str) -> str:
        """Resolve a path as the process has. The process may have changed its folder since."""
        if not os.path.isabs(path):
            now = os.path.join(f"/proc/{pid}/cwd", path)
            path = now if os.path.exists(now) else os.path.join(self._folder, path)
        folder, name = os.path.split(path)
        is_plain = os.path.normpath(folder) == folder and not folder.startswith(f"/proc/{pid}/cwd")
        return path if is_plain else os.path.join(os.path.realpath(folder), name)
