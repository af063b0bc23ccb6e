"""The search order. Each place is produced only when the ones before it have failed."""

from __future__ import annotations

import os
import sys

from .._util import files as files_
from .._util import paths
from ..nvidia import catalog, layouts
from ..system import loader
from .target import Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    Place = tuple[str, str]  # a folder, and its `found_via`


def library_folders(target: Target, search: Iterable[str]) -> Iterator[Place]:
    # The driver comes with the machine. A copy in a wheel or a toolkit would not fit its kernel.
    is_driver = target.entry is not None and target.entry.kind == "driver"

    def inside(roots: Iterable[Place]) -> Iterator[Place]:
        for root, via in () if is_driver else roots:
            yield from _via(layouts.folders(root), via)

    yield from _via([*search, *paths.from_variable("SAFELOAD_PATH")], "search")
    yield from inside(environment_roots())
    yield from _via(loader.library_path(), "library-path")
    yield from inside(variable_roots(target.entry.variable if target.entry else None))
    yield from _via(loader.system_folders(target.matches), "system")
    yield from _via(layouts.DRIVER_FOLDERS if is_driver else (), "system")
    yield from inside(discovered_roots())


def environment_roots() -> Iterator[Place]:
    """Wheels, then conda. `nvidia.__path__` would miss PYTHONPATH and `pip install --target`."""
    for entry in list(sys.path):
        if isinstance(entry, str) and "\0" not in entry:
            try:
                site = paths.absolute(entry)
            except FileNotFoundError:  # the working directory was deleted
                continue
            yield from _via(layouts.wheel_roots(site), "wheel")
    for prefix in paths.from_variable("CONDA_PREFIX"):
        yield from _via(files_.expand(prefix, layouts.CONDA_ROOT), "conda")


def variable_roots(product_variable: str | None) -> Iterator[Place]:
    for variable in filter(None, (product_variable, *layouts.TOOLKIT_VARIABLES)):
        yield from _via(paths.from_variable(variable), "toolkit")


def discovered_roots() -> Iterator[Place]:
    """The toolkit around the cudart that the system loader would find, then the usual folders."""
    cudart = Target("cudart", None, ("cudart",))
    for folder in [*loader.library_path(), *loader.system_folders(cudart.matches)]:
        if files := files_in(folder, cudart):
            root = layouts.root_of(paths.real(files[0])) or layouts.root_of(files[0])
            if root and not catalog.is_stub(files[0]):
                yield root, "toolkit"
                break
    yield from _via(layouts.usual_roots(), "toolkit")


def files_in(folder: str, target: Target) -> list[str]:
    """The target's files in one folder, newest first, and each file under one name."""
    names = sorted(filter(target.matches, files_.listing(folder)))
    names.sort(key=catalog.release_order, reverse=True)
    spellings: dict[object, list[str]] = {}
    for name in names:
        path = os.path.join(folder, name)
        spellings.setdefault(files_.identity(path) or path, []).append(path)
    # Of libfoo.so, libfoo.so.1 and libfoo.so.1.2.3, the loader itself would use the second.
    files = [min(same, key=lambda p: (p.endswith(".so"), len(p))) for same in spellings.values()]
    # A wheel cannot hold links, so there they are three copies. Others will open the second.
    newest = loader.try_read(files[0]) if len(files) > 1 else None
    if newest and newest.soname and (named := os.path.join(folder, newest.soname)) in files:
        copy = loader.try_read(named)
        files.sort(key=lambda path: not (path == named and copy and copy.size == newest.size))
    return files


def describe(folders: Iterable[Place]) -> list[str]:
    """A numbered line for each folder, but one for all the wheels of a site-packages."""
    lines: dict[str, None] = {}
    for folder, via in folders:
        if via == "wheel":
            folder = folder.partition(f"{os.sep}nvidia{os.sep}")[0]
        elif not os.path.isdir(folder):
            via += ", not a folder"
        lines[f"{folder} ({via})"] = None
    return [f"  {number}. {line}" for number, line in enumerate(lines, 1)]


def _via(folders: Iterable[str], via: str) -> Iterator[Place]:
    return ((folder, via) for folder in folders)
