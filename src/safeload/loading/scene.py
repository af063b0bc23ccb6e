"""The libraries that a candidate would find around it."""

from __future__ import annotations

import os

from .. import catalog
from ..already_loaded import LoadedLibrary
from .order import needs_first

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from .._util.files import Identity
    from ..search.target import Target
    from .plan import Plan


class Scene:
    """The host's libraries, and after them those of the `plans` that earlier targets chose."""

    def __init__(self, host: Iterable[LoadedLibrary], plans: Sequence[Plan] = ()) -> None:
        self.host = tuple(host)
        self.plans = tuple(plans)
        self.planned = [
            LoadedLibrary(b.path, b.path, b.path, b.identity, b.soname, b, is_global=plan.is_global)
            for plan in plans
            for b in plan.files
        ]
        self.residents = [*self.host, *self.planned]
        # The first copy of a soname serves every later dependent, whatever their RUNPATH says.
        self.by_key = {resident.key: resident for resident in reversed(self.residents)}
        self._by_identity = {resident.identity: resident for resident in self.residents}

    def then(self, plan: Plan) -> Scene:
        return Scene(self.host, (*self.plans, plan))

    def holding(self, path: str, identity: Identity | None = None) -> LoadedLibrary | None:
        """What opening `path` would give back. The loader goes by the name, then by the file."""
        by_name = (r for r in self.residents if path in (r.loaded_as, r.path))
        return next(by_name, None) or (self._by_identity.get(identity) if identity else None)

    def copies_of(self, target: Target) -> list[LoadedLibrary]:
        def names(resident: LoadedLibrary) -> set[str]:
            return {resident.key, *map(os.path.basename, (resident.path, resident.file))}

        return [r for r in self.residents if any(map(target.matches, names(r)))]

    def closure(self, residents: Iterable[LoadedLibrary]) -> list[LoadedLibrary]:
        """`residents` and all that they need, each after its dependencies."""
        return needs_first(
            residents, lambda r: [self.by_key[k] for k in r.needs if k in self.by_key]
        )

    def cuda_majors(self) -> set[int]:
        ours = [b for r in self.residents if catalog.by_file_name(r.key) and (b := r.intact)]
        return {major for binary in ours if (major := catalog.cuda_of(binary))}
