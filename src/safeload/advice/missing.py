"""Explains a library that was not found: where it is, or how to get it."""

from __future__ import annotations

import os

from .. import catalog
from ..base.causes import MissingDependency
from ..base.text import shell_command
from ..catalog import requirements, search, wheels
from ..catalog.requirements import Need
from ..catalog.search import Target
from ..system import headers, loader
from . import Explanation, remedies

# The system libraries that wheels most often expect. Each soname maps to its package on Debian and
# Ubuntu, and its package on Fedora.
_PACKAGES = {
    "libGL.so.1": ("libgl1", "libglvnd-glx"),
    "libEGL.so.1": ("libegl1", "libglvnd-egl"),
    "libOpenGL.so.0": ("libopengl0", "libglvnd-opengl"),
    "libGLU.so.1": ("libglu1-mesa", "mesa-libGLU"),
    "libvulkan.so.1": ("libvulkan1", "vulkan-loader"),
    "libOpenCL.so.1": ("ocl-icd-libopencl1", "ocl-icd"),
    "libglib-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libgthread-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libgobject-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libX11.so.6": ("libx11-6", "libX11"),
    "libXext.so.6": ("libxext6", "libXext"),
    "libXrender.so.1": ("libxrender1", "libXrender"),
    "libSM.so.6": ("libsm6", "libSM"),
    "libICE.so.6": ("libice6", "libICE"),
    "libxcb.so.1": ("libxcb1", "libxcb"),
    "libxkbcommon.so.0": ("libxkbcommon0", "libxkbcommon"),
    "libdbus-1.so.3": ("libdbus-1-3", "dbus-libs"),
    "libfontconfig.so.1": ("libfontconfig1", "fontconfig"),
    "libfreetype.so.6": ("libfreetype6", "freetype"),
    "libcairo.so.2": ("libcairo2", "cairo"),
    "libpango-1.0.so.0": ("libpango-1.0-0", "pango"),
    "libasound.so.2": ("libasound2", "alsa-lib"),
    "libsndfile.so.1": ("libsndfile1", "libsndfile"),
    "libportaudio.so.2": ("libportaudio2", "portaudio"),
    "libgomp.so.1": ("libgomp1", "libgomp"),
    "libgfortran.so.5": ("libgfortran5", "libgfortran"),
    "libatomic.so.1": ("libatomic1", "libatomic"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++"),
    "libnuma.so.1": ("libnuma1", "numactl-libs"),
    "libibverbs.so.1": ("libibverbs1", "libibverbs"),
    "librdmacm.so.1": ("librdmacm1", "librdmacm"),
    "libz.so.1": ("zlib1g", "zlib"),
    "libexpat.so.1": ("libexpat1", "expat"),
    "libcrypt.so.1": ("libcrypt1", "libxcrypt-compat"),
    "libsqlite3.so.0": ("libsqlite3-0", "sqlite-libs"),
    "libpq.so.5": ("libpq5", "libpq"),
    "libodbc.so.2": ("libodbc2", "unixODBC"),
    "libmagic.so.1": ("libmagic1", "file-libs"),
    "libusb-1.0.so.0": ("libusb-1.0-0", "libusb1"),
}
_VISUAL_CPP = ("msvcp140", "vcruntime140", "vcomp140", "concrt140")


def explain_missing(cause: MissingDependency) -> Explanation:
    """Explain a missing dependency, or a missing library that other code asked the loader for.

    The most specific explanation that applies is given:

    1. An installed package lists the file, and the file has been deleted.
    2. A violated requirement has brought in a package that lacks the library.
    3. The library is installed, but in a folder that the system loader does not search.
    4. The library is not installed.
    """
    start = f"{cause.dependent} needs {cause.name}, which " if cause.dependent else ""

    def explanation(problem: str, remedy: str | None) -> Explanation:
        return Explanation("missing-dependency", start + problem, remedy)

    deleted = _deleted_file(cause.name)
    if deleted:
        return explanation(f"is gone from {os.path.dirname(deleted)}", remedies.reinstall(deleted))
    if os.path.dirname(cause.name):
        return explanation("was not found", None)

    entry = catalog.by_file_name(cause.name)
    violation = violated_requirement(cause)
    if violation:
        problem = f"was not found. {remedies.describe_violation(violation)}"
        return explanation(problem, remedies.for_violation(violation))
    elsewhere = _installed_copy(cause.name) if cause.is_loaders_search else None
    if elsewhere:
        problem = f"is at {elsewhere}, where the system loader does not look"
        return explanation(problem, _advice_for_loader(elsewhere, cause.name))
    return explanation("was not found", _install_dependency(cause, entry))


def violated_requirement(cause: MissingDependency) -> Need | None:
    """Find a violated requirement on the package that should have provided a missing library.

    Typically the installed package is a build for another CUDA major, or for the CPU only. A
    violation counts only if the library is in the catalog, or is named like one of that package's
    files.
    """
    if cause.dependent is None or catalog.is_driver(cause.name):
        return None
    need = requirements.violation_for_file(cause.dependent)
    if need is None or need.provider is None:
        return None
    stems = tuple(file.name.partition(".")[0] for file in need.provider.files)
    is_related = loader.name_key(cause.name).startswith(stems)  # as libc10_cuda is to libc10
    return need if catalog.by_file_name(cause.name) or is_related else None


def install_advice(entry: catalog.Entry | None, name: str, cuda: int | None = None) -> str:
    """Say how to get a library that safeload's own search did not find."""
    if entry:
        return catalog.vendor_of(entry).install_advice(entry, name, cuda)
    advice = _system_package_advice(name)
    return advice or f"install {name}, or name its folder in search= or SAFELOAD_PATH"


def _install_dependency(cause: MissingDependency, entry: catalog.Entry | None) -> str:
    if entry is None:
        if cause.is_loaders_search and not _system_package_advice(cause.name):
            return f"install {cause.name}, or if it is installed, {loader.HOW_TO_ADD_A_FOLDER}"
        return install_advice(None, cause.name)

    dependent = headers.try_read(cause.dependent) if cause.dependent else None
    advice = install_advice(entry, cause.name, catalog.cuda_of(dependent) if dependent else None)
    if entry.is_driver:
        return advice
    # Prefer the exact release that the dependent's package requires.
    vendor = catalog.vendor_of(entry)
    for need in requirements.needs_of_file(dependent.path) if dependent else ():
        if need.provider is None and vendor.is_wheel_of(need.requirement.name, entry):
            return shell_command("pip", "install", need.specification)
    if cause.is_loaders_search:
        return f"{advice}; then call safeload.load({cause.name!r}) first"
    return advice


def _deleted_file(name: str) -> str | None:
    """Find a file of this name or path that a package has recorded, and that is gone."""
    key = loader.name_key(name)
    for package in wheels.installed():
        for file in package.files:
            if (key == file.name or name == file.path) and not os.path.exists(file.path):
                return file.path
    return None


def _installed_copy(name: str) -> str | None:
    if not loader.is_file_name(name):
        return None
    for found in search.in_search_order(Target.for_file_name(name), ()):
        if headers.try_read(found.path):
            return found.path
    return None


def _advice_for_loader(path: str, name: str) -> str | None:
    """Say how to make the system loader resolve `name` to the file at `path`.

    Preloading works only if the file's soname is `name`. Adding its folder works only if its file
    name is `name`.
    """
    key, ways = loader.name_key(name), []
    if loader.name_key(headers.read(path).soname or "") == key:
        ways.append(f"call safeload.load({path!r}) first")
    if loader.name_key(os.path.basename(path)) == key:
        ways.append(loader.how_to_add(os.path.dirname(path)))
    return ", or ".join(ways) or None


def _system_package_advice(file_name: str) -> str | None:
    """Say how to install a well-known system library."""
    if file_name in _PACKAGES:
        debian, fedora = _PACKAGES[file_name]
        return f"apt-get install {debian} on Debian or Ubuntu, or dnf install {fedora} on Fedora"
    if loader.name_key(file_name).startswith(_VISUAL_CPP):
        return "install Microsoft's Visual C++ Redistributable"
    return None
