"""Checks a caller's arguments and environment variables, before anything else happens."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from ..already_loaded import LoadedLibrary
from ..base import paths
from ..base.errors import NotFoundError, ProbeUnavailableError, own_errors_as_unavailable
from ..base.modules import import_privately
from ..base.record import Record
from ..base.shadows import StandardLibraryFirst
from ..catalog.search import Target
from ..system import loader

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths = Path | Iterable[Path]
Names = str | Iterable[str]
CheckFunction = Callable[[ctypes.CDLL], object]
Scope = Literal["local", "global"]
Targets = Path | Iterable[Path] | Mapping[Any, Mapping[str, Any] | None]

DEFAULT_TIMEOUT = 90.0 if sys.platform == "win32" else 30.0  # virus scans are slow
_LONGEST_TIMEOUT = 1e300  # stands for infinity, which arithmetic on deadlines cannot take
CACHE_VARIABLE = "SAFELOAD_CACHE"
_CUDA_MAJORS = range(1, 100)
SWITCH_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}
# The keywords of `load` that a set of targets shares, and those that each member has for itself.
SHARED_KEYS = ("search", "cuda", "scope", "timeout", "strict")
MEMBER_KEYS = ("version", "symbols", "check")


class Request(Record):
    """One target, and everything that the caller requires of it."""

    target: Target
    search: tuple[str, ...] = ()
    version: str | None = None
    cuda: int | None = None
    symbols: tuple[str, ...] = ()
    check: bytes | None = None  # pickled, so that a process can pass it on without importing it
    is_global: bool = False
    timeout: float = DEFAULT_TIMEOUT
    is_strict: bool = False

    def is_answered_by(self, library: LoadedLibrary) -> bool:
        """Say whether a loaded library is a copy of the target, by its path or one of its names."""
        if self.target.file:
            return self.target.file.path in (library.loaded_as, library.path)
        file_names = map(os.path.basename, (library.path, library.file))
        return any(map(self.target.matches, {library.key, *file_names, *library.provided_names}))


def require_supported() -> None:
    """Raise ProbeUnavailableError on a system that safeload does not know."""
    if sys.platform not in ("linux", "win32"):
        raise ProbeUnavailableError(
            f"{sys.platform} is not supported: safeload works on Linux and Windows"
        )


def parse(
    target: Path,
    search: Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: Names = (),
    check: CheckFunction | None = None,
    scope: str = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> Request:
    """Turn the arguments of `load` into a Request, or raise TypeError or ValueError."""
    require_supported()
    return Request(
        _parse_target(target),
        parse_search(search),
        _parse_version(version),
        parse_cuda(cuda),
        parse_names(symbols, "symbols"),
        _parse_check(check),
        _parse_scope(scope),
        parse_timeout(timeout),
        parse_strict(strict),
    )


def parse_many(
    targets: Any,
    search: Paths = (),
    cuda: int | None = None,
    scope: str = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> dict[Any, Request]:
    """Turn the arguments of `load_all` into a Request for each target."""
    shared: dict[str, Any] = {"cuda": cuda, "scope": scope, "timeout": timeout, "strict": strict}
    # This checks the shared arguments even with no targets, and reads an iterator only once.
    shared["search"] = parse("any", search, **shared).search
    requests = {}
    for target in _as_list(targets, "targets"):
        requests[target] = parse(target, **shared, **_own_requirements(targets, target))
    return requests


def parse_variables(env: object) -> dict[str, str | None]:
    """Check `env`, which maps names to values. None unsets a variable."""
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise TypeError(f"env must be a mapping of names to values, not {env!r}")
    variables: dict[str, str | None] = {}
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"env has {name!r}, which cannot be the name of a variable")
        if value is None:
            variables[name] = None
        else:
            variables[name] = as_text(value, f"the value of {name} in env")
    return variables


def _own_requirements(targets: Any, target: object) -> Any:
    if not hasattr(targets, "keys") or targets[target] is None:
        return {}
    own = targets[target]
    if not hasattr(own, "keys"):
        raise TypeError(f"the requirements of {target!r} must be a mapping, not {own!r}")
    for key in own:
        if key not in MEMBER_KEYS:
            raise TypeError(f"{target!r} has {key!r}; it may have {', '.join(MEMBER_KEYS)}")
    return own


def _parse_target(target: Path) -> Target:
    text = paths.tidy(as_text(target, "the target"))
    if not text.strip():
        raise ValueError("the target is empty: give a library's name or path")
    if isinstance(target, os.PathLike) or os.sep in text or "/" in text or text.endswith(".whl"):
        expanded = loader.expand_tokens(text)  # as dlopen would
        if expanded != text and not os.path.lexists(text):
            text = expanded
        with _needing_working_directory(text):
            return Target.for_path(paths.absolute(text))
    text = text.strip()
    if loader.is_file_name(text):
        return Target.for_file_name(text)
    return Target.for_name(text)


def parse_search(search: Paths | None) -> tuple[str, ...]:
    """Return the absolute folders that `search=` names."""
    if search is None:
        return ()
    folders = []
    for entry in _as_list(search, "search"):
        text = as_text(entry, "a search folder")
        with _needing_working_directory(text):
            folders += paths.split_list(text)
    return tuple(folders)


@contextmanager
def _needing_working_directory(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        problem = f"cannot find {path!r}: it is relative, and the working directory was deleted"
        raise NotFoundError(problem) from None


def parse_names(names: Names | None, argument: str) -> tuple[str, ...]:
    """Check that an argument is one name, or a list of names."""
    if names is None:
        return ()
    texts = tuple([as_text(name, f"each of the {argument}") for name in _as_list(names, argument)])
    if "" in texts:
        raise ValueError(f"one of the {argument} is empty")
    return texts


def check_module_name(name: str) -> None:
    """Raise TypeError or ValueError unless `name` is a module's absolute name."""
    if not isinstance(name, str):
        raise TypeError(f"the module's name must be a string, not {name!r}")
    if not all(name.split(".")) or not name.isprintable():
        raise ValueError(f"the module's name must be absolute, such as 'a.b', not {name!r}")


def parse_cuda(cuda: int | None) -> int | None:
    """Return the CUDA major that the argument asks for, or else SAFELOAD_CUDA."""
    if cuda is None:
        text = os.environ.get("SAFELOAD_CUDA", "").strip()
        if not text:
            return None
        if not text.isdecimal() or len(text) > 2 or int(text) not in _CUDA_MAJORS:
            raise ValueError(f"SAFELOAD_CUDA must be a major such as 12, not {text!r}")
        return int(text)
    if not isinstance(cuda, int) or isinstance(cuda, bool):
        raise TypeError(f"cuda must be a major such as 12, not {cuda!r}")
    if cuda not in _CUDA_MAJORS:
        raise ValueError(f"cuda must be a major such as 12, not {cuda!r}")
    return cuda


def parse_timeout(timeout: float | None) -> float:
    """Return the seconds that the argument allows, or else SAFELOAD_TIMEOUT, or the default."""
    if timeout is not None:
        return parse_seconds(timeout, "timeout")
    text = os.environ.get("SAFELOAD_TIMEOUT", "").strip()
    if not text:
        return DEFAULT_TIMEOUT
    try:
        return parse_seconds(float(text), "SAFELOAD_TIMEOUT")
    except ValueError:
        raise ValueError(
            f"SAFELOAD_TIMEOUT must be a positive number of seconds, not {text!r}"
        ) from None


def parse_seconds(value: object, name: str) -> float:
    """Check that the argument called `name` is a positive number of seconds."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not value > 0:  # NaN fails this too
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(min(value, _LONGEST_TIMEOUT))


def parse_strict(strict: bool | None) -> bool:
    """Return the argument, or else SAFELOAD_STRICT."""
    if strict is None:
        text = os.environ.get("SAFELOAD_STRICT", "").strip()
        if text.lower() not in SWITCH_VALUES:
            raise ValueError(f"SAFELOAD_STRICT must be 1 or 0, not {text!r}")
        return SWITCH_VALUES[text.lower()]
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True, False or None, not {strict!r}")
    return strict


def _parse_check(check: CheckFunction | None) -> bytes | None:
    if check is None:
        return None
    if not callable(check):
        raise TypeError(f"check must be a function, not {check!r}")
    with own_errors_as_unavailable(TypeError):
        with StandardLibraryFirst():
            from ..steps.calling import pickled  # only a check needs pickle
        return pickled(check, "check")


def _parse_scope(scope: str) -> bool:
    if scope not in ("local", "global"):
        error = ValueError if isinstance(scope, str) else TypeError
        raise error(f"scope must be 'local' or 'global', not {scope!r}")
    return scope == "global" and loader.HAS_SCOPES


def _parse_version(version: str | None) -> str | None:
    if version is None:
        return None
    if not isinstance(version, str):
        raise TypeError(f"version must be a string such as '>=12.4,<13', not {version!r}")

    with own_errors_as_unavailable():
        specifiers = import_privately("packaging", "specifiers")
    try:
        is_valid = len(specifiers.SpecifierSet(version)) > 0
    except specifiers.InvalidSpecifier:
        is_valid = False
    if not is_valid:
        raise ValueError(f"version must be a specifier such as '>=12.4,<13', not {version!r}")
    return version


def _as_list(value: Any, name: str) -> Iterable[Any]:
    """Accept one string or path in place of a list."""
    if isinstance(value, str | bytes) or hasattr(value, "__fspath__"):
        return [value]
    try:
        return list(value)
    except TypeError:
        raise TypeError(f"{name} must be a string or a list, not {value!r}") from None


def as_text(value: Path, name: str) -> str:
    """Check that the argument called `name` is text that the system can take."""
    try:
        text = os.fsdecode(value)
        os.fsencode(text)
    except TypeError:
        raise TypeError(f"{name} must be str, bytes or a path, not {value!r}") from None
    except UnicodeError:
        raise ValueError(f"{name} cannot be a name on this system: {value!r}") from None
    if "\0" in text:
        raise ValueError(f"{name} contains a NUL byte: {text!r}")
    return text
