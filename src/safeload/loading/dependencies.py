"""Which file should serve a dependency that nothing loaded serves yet."""

from __future__ import annotations

import os

from .. import catalog
from .._util import files, paths
from ..binary import BadBinary
from ..search import candidates
from ..search.folder import is_stub
from ..search.target import Target
from ..system import loader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from ..binary import Binary


class Dependencies:
    def __init__(self, search: Sequence[str], banned: Iterable[str] = ()) -> None:
        self._search = search
        self.banned = frozenset(banned)

    def choose(self, name: str, user: Binary, natural: str | None) -> Binary | None:
        """The file for `name`, given the one that the system loader would take.

        Raises BadBinary if that one, or the one beside `user`, is damaged and no other will do.
        """
        target, key = Target.for_file_name(name), loader.name_key(name)
        pinned = _pinned(target.entry.name) if target.entry else None
        if pinned and loader.name_key(pinned.soname or "") == key:  # else it is another major
            return pinned
        other_major = None
        for path in self._options(target, user, natural):
            binary = loader.try_read(path)
            if not binary or path in self.banned:
                continue
            # Opening a file first helps only if it then answers to that name.
            if path != natural and loader.name_key(binary.soname or "") != key:
                continue
            if not target.entry or (not is_stub(path) and _same_major(user, binary)):
                return binary
            other_major = other_major or (None if is_stub(path) else binary)
        return other_major or self._last_resort(name, user, natural)

    def _last_resort(self, name: str, user: Binary, natural: str | None) -> Binary | None:
        """The loader's choice. If it has none, a bad sibling is a fault and not an absence."""
        siblings = [os.path.join(home, name) for home in _homes(user)]
        path = natural or next(filter(os.path.lexists, siblings), None)
        try:
            binary = loader.read(path) if path else None
            if not natural and path in self.banned:
                raise BadBinary("does not load")
        except BadBinary as error:
            raise BadBinary(f"needs {path}, which {error}", error.status) from None
        return binary if natural else None

    def _options(self, target: Target, user: Binary, natural: str | None) -> Iterator[str]:
        """The user's own installation comes first, and the search for any copy last."""
        entry = target.entry
        folder = os.path.dirname(natural or "")
        if natural and files.identity(folder) in map(files.identity, loader.own_folders(user)):
            yield natural
        for home in _homes(user):
            sibling = os.path.join(home, target.name)
            # Between system libraries, LD_LIBRARY_PATH and the cache keep their say.
            if os.path.exists(sibling) and (home == folder or entry or not loader.is_system(home)):
                yield sibling
        if entry and not entry.is_driver:
            yield from self._in_installation(target, user)
        elif natural:
            yield natural
        yield from (found.path for found in candidates.in_search_order(target, self._search))

    def _in_installation(self, target: Target, user: Binary) -> Iterator[str]:
        assert target.entry
        layout = catalog.vendor_of(target.entry).layout
        roots = layout.roots_around(user.path)
        folders = ((folder, "") for root in roots for folder in layout.folders_in(root))
        return (found.path for found in candidates.in_folders(target, folders))

    def late_names(self, user: Binary, loaded: Sequence[str]) -> list[str]:
        """The files that `user` will ask for by name while it runs, given the `loaded` names."""
        entry = catalog.entry_of(user)
        names = [name for name in user.delayed if _is_installable(name)]
        if entry and catalog.has_parts(entry):
            beside = [name for home in _homes(user) for name in sorted(files.listing(home))]
            for name in filter(lambda name: catalog.is_part_of(name, user), beside):
                part = loader.try_read(os.path.join(_homes(user)[-1], name))
                names.append(part.soname if part and part.soname else name)
            names += [name for name in loaded if catalog.is_part_of(name, user)]
        for late in entry.late if entry else ():
            names += self._soname_of(Target.for_name(late), user)
        return list(dict.fromkeys(names))

    def _soname_of(self, target: Target, user: Binary) -> list[str]:
        """The soname that a catalog library has in the user's CUDA major, if it is installed."""
        for path in self._anywhere(target, user):
            binary = loader.try_read(path)
            if binary and binary.soname and _same_major(user, binary):
                return [binary.soname]
        return []

    def _anywhere(self, target: Target, user: Binary) -> Iterator[str]:
        beside = [(home, "") for home in _homes(user)]
        yield from (found.path for found in candidates.in_folders(target, beside))
        yield from self._in_installation(target, user)
        if catalog.cuda_of(user):  # else a copy from elsewhere might be of any major
            yield from (found.path for found in candidates.in_search_order(target, self._search))


def _pinned(name: str) -> Binary | None:
    target = Target.for_name(name)
    try:
        return loader.read(target.file.path) if target.file else None
    except BadBinary as error:
        reason = f"needs {name}, and the file that {target.pin_variable} names {error}"
        raise BadBinary(reason, error.status) from None


def _homes(user: Binary) -> list[str]:
    return list(dict.fromkeys(map(os.path.dirname, (user.path, paths.real(user.path)))))


def _is_installable(name: str) -> bool:
    entry = catalog.by_file_name(name)
    return entry is not None and not entry.is_driver


def _same_major(user: Binary, provider: Binary) -> bool:
    return len({catalog.cuda_of(user), catalog.cuda_of(provider)} - {None}) < 2
