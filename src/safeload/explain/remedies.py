"""The advice that `messages` and `errors` choose from."""

from __future__ import annotations

import os

from .. import catalog
from .._util.modules import is_imported_within, top_package
from .._util.wording import shell_command
from ..already_loaded import LoadedLibrary
from ..already_loaded.importers import finished_importer_of
from ..causes import BadFile, Interference
from ..system import loader


def install(entry: catalog.Entry | None, name: str) -> str:
    """Say how to get a library that was not found."""
    if entry is None:
        return f"install {name}, or name its folder in search= or SAFELOAD_PATH"
    return catalog.vendor_of(entry).install_advice(entry)


def show_to_loader(name: str) -> str | None:
    """Say how to get a library that other code asks the system loader for."""
    if os.path.dirname(name):
        return None
    entry = catalog.by_file_name(name)
    if entry and entry.is_driver:
        return install(entry, name)
    return f"install {name}, or if it is installed, {loader.HOW_TO_ADD_A_FOLDER}"


def reinstall(path: str) -> str:
    """Say how to get a sound copy of a file."""
    owner = catalog.owner_of_path(path)
    if owner is None:
        return "replace the file with a sound copy"
    if owner.kind == "conda":
        package = f"{owner.name}={owner.version}"
        return shell_command("conda", "install", "--force-reinstall", package)
    package = f"{owner.name}=={owner.version}"
    return shell_command("pip", "install", "--force-reinstall", "--no-deps", package)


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


def for_hazards(hazards: tuple[str, ...]) -> str:
    """Say what to do about a library that a strict load refuses."""
    if hazards == ("replaced-dependency",):
        return "restart this process"
    return "use another build, or accept the hazard with strict=False"


def call_earlier(culprit: LoadedLibrary) -> str:
    """Say how to get ahead of a loaded copy."""
    return f"make this call before {_origin(culprit)}, or remove that copy"


def load_first(better_copy: str, culprit: LoadedLibrary) -> str:
    """Say how to put a better dependency in the culprit's place."""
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
    importer = finished_importer_of(culprit)
    if module is None or (importer and is_imported_within(importer, top_package(module))):
        return f"load it before {catalog.origin(culprit.path, importer)}"
    if importer and importer != top_package(module):
        return f"import {module} before {importer}"
    return f"import {module} before {catalog.origin(culprit.path, None)}"


def _origin(culprit: LoadedLibrary) -> str:
    return catalog.origin(culprit.path, finished_importer_of(culprit))
