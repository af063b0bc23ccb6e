"""The advice that `messages` and `errors` choose from."""

from __future__ import annotations

from .. import catalog
from .._util.wording import shell_command
from ..already_loaded import LoadedLibrary
from ..causes import BadFile, Interference


def install(entry: catalog.Entry | None, name: str) -> str:
    """Say how to get a library that was not found."""
    if entry is None:
        return f"install {name}, or name its folder in search= or SAFELOAD_PATH"
    return catalog.vendor_of(entry).install_advice(entry)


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
        case "damaged":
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
    return f"make this call before whatever loads {culprit.path}, or remove that copy"


def load_first(better_copy: str, culprit: LoadedLibrary) -> str:
    """Say how to put a better dependency in the culprit's place."""
    return f"call safeload.load({better_copy!r}) before whatever loads {culprit.path}"


def keep_apart(cause: Interference, culprit: LoadedLibrary) -> str:
    """Say how to use a library that fails beside the culprit."""
    if cause.works_if_first:
        action = f"import {cause.module}" if cause.module else "load it"
        return f"{action} before whatever loads {culprit.path}"
    apart = "use it in a process of its own, as with safeload.run_isolated"
    if cause.works_if_first is None:
        return apart
    return f"they fail in either order, so {apart}"
