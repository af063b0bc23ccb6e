"""The remedies that messages end with. Each is a phrase that follows "Fix:"."""

from __future__ import annotations

from contextlib import suppress

from .. import catalog
from ..already_loaded import LoadedLibrary
from ..already_loaded.importers import finished_importer_of, importer_of
from ..base.causes import BadFile, ChildDeath, Interference, Unmet, WrongVersion
from ..base.modules import is_imported_within, top_package
from ..base.text import shell_command
from ..catalog import owners
from ..catalog.packages import Package
from ..catalog.requirements import Need
from ..system import headers
from ..system.binary import BadBinary

FOR_THIS_PROCESSOR = "use a build for this processor, or build it from source here"
_SPARE_TLS = 16384  # bytes, for the libraries that are loaded before and after one


# For a bad file or package.


def reinstall(path: str) -> str:
    """Say how to get an undamaged copy of a file."""
    owner = owners.installer_of(path) or catalog.owner_of_path(path)
    return reinstall_package(owner.package) if owner else "replace the file with a sound copy"


def reinstall_package(package: Package) -> str:
    """Return the command that installs a wheel or a conda package again."""
    name, version = package.name, package.version
    if package.kind == "conda":
        return shell_command("conda", "install", "--force-reinstall", f"{name}={version}")
    command = shell_command(
        "pip", "install", "--force-reinstall", "--no-deps", f"{name}=={version}"
    )
    # PyPI has no version such as 2.5.1+cu121.
    return f"{command}, with the --index-url that it came from" if "+" in version else command


def replace_crashing(path: str) -> str:
    """Say what to do about a file that crashes. Installing the same bytes again would not help."""
    owner = owners.installer_of(path)
    if owner and owner.file.is_as_recorded():
        return f"the file is just as {owner.package} shipped it, so use another version or build"
    return reinstall(path)


def repair(cause: BadFile, is_dependency: bool) -> str | None:
    """Say what to do about a bad file, if anything is known to help."""
    match cause.defect:
        case "damaged" | "other-format":
            return reinstall(cause.file)
        case "forbidden":
            return "let this user read the file"
        case "unnameable":
            return "rename that folder"
        case "wrong-architecture":
            return "install the build for this processor"
        case "linker-script" if not is_dependency:
            return "load the versioned file that the script names"
    return None


def describe_violation(need: Need) -> str:
    """Quote a violated requirement."""
    return f"{need.dependent} requires {need.specification}, and {need.provider} is installed"


def for_violation(need: Need) -> str:
    """Say how to meet a violated requirement."""
    assert need.provider is not None
    other_build = f"the {need.dependent.name} that was built for {need.provider.name}"
    command = shell_command("pip", "install", need.specification)
    return f"{command}, or install {other_build} {need.provider.version}"


# For a library that fails the caller's conditions.


def for_crashed_check(death: ChildDeath) -> str:
    """Say what to do about a caller's check that has killed the child."""
    if death.works_if_global:
        return "load it with scope='global', with which the check passes"
    if death.status == "timeout":
        return "if the check is only slow, raise the timeout"
    return "make sure that the check calls the library rightly; if it does, use another build"


def for_unmet(cause: Unmet) -> str | None:
    """Say what to do about a library that is not the one asked for, if anything helps."""
    if isinstance(cause, WrongVersion) and cause.found is None:
        return "drop version=, and give a check= that calls the library's own version function"
    return None


def for_hazards(hazards: tuple[str, ...]) -> str:
    """Say what to do about a library that a strict load refuses."""
    if hazards == ("replaced-dependency",):
        return "restart this process"
    return "use another build, or accept the hazard with strict=False"


# For the limits of glibc's loader.


def reserve_tls(path: str) -> str:
    """Say how to make room for a library's static thread-local storage."""
    binary = headers.try_read(path)
    size = (binary.tls_size if binary else 0) + _SPARE_TLS
    advice = f"start the program with GLIBC_TUNABLES=glibc.rtld.optional_static_tls={size}"
    return advice + _or_preload(path)


def _or_preload(path: str) -> str:
    """Offer LD_PRELOAD, unless it cannot name the file, or other programs could not load it."""
    binary = headers.try_read(path)
    with suppress(BadBinary):
        needs_python = binary is None or any(name.startswith("Py") for _, name in binary.imports())
        if not needs_python and " " not in path and ":" not in path:
            return f", or with LD_PRELOAD={shell_command(path)}"
    return ""


def allow_executable_stack(path: str) -> str:
    """Say how to load a library that asks for an executable stack, which glibc 2.41 refuses."""
    command = shell_command("patchelf", "--clear-execstack", path)
    advice = "start the program with GLIBC_TUNABLES=glibc.rtld.execstack=2"
    return f"{advice}; or, since few libraries really need it, {command}"


# For a conflict with a library that is already loaded: the culprit.


def describe(library: LoadedLibrary) -> str:
    """Name a loaded library, with its package and the import that loaded it."""
    description = catalog.describe(library.intact) if library.intact else library.path
    importer = importer_of(library)
    return f"{description}, which import {importer} loaded" if importer else description


def call_earlier(culprit: LoadedLibrary) -> str:
    """Advise the caller to load the library before the conflicting copy is loaded."""
    return f"make this call before {_origin(culprit)}, or remove that copy"


def load_first(better_copy: str, culprit: LoadedLibrary) -> str:
    """Advise the caller to load a better copy of a dependency before the culprit is loaded."""
    return f"call safeload.load({better_copy!r}) before {_origin(culprit)}"


def keep_apart(cause: Interference, culprit: LoadedLibrary) -> str:
    """Say how to use a library that fails beside the culprit."""
    if cause.works_if_first:
        return _go_first(cause.module, culprit)
    apart = "use it in a process of its own, as with safeload.run_isolated"
    if cause.works_if_first is None:
        return apart
    return f"they fail in either order, so {apart}"


def _go_first(module: str | None, culprit: LoadedLibrary) -> str:
    """Advise the caller to load a library, or to import `module`, before the culprit is loaded.

    If the culprit's importer runs inside the module's own package, the caller cannot reorder the
    two imports. The advice is then to load the library itself first.
    """
    importer = finished_importer_of(culprit)
    if module is None or (importer and is_imported_within(importer, top_package(module))):
        return f"load it before {catalog.origin(culprit.path, importer)}"
    if importer and importer != top_package(module):
        return f"import {module} before {importer}"
    return f"import {module} before {catalog.origin(culprit.path, None)}"


def _origin(culprit: LoadedLibrary) -> str:
    return catalog.origin(culprit.path, finished_importer_of(culprit))
