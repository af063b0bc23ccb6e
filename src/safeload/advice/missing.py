"""Explains a library that was not found: where it is, or how to get it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial

from .. import catalog
from ..base.causes import MissingDependency
from ..base.problems import Command, Fix, Fixes, Problem, either, fix
from ..base.text import listed
from ..catalog import installers, requirements, wheels
from ..catalog.packages import Package
from ..catalog.requirements import Need
from ..engine.verdict import Verdict
from ..system import headers, loader
from . import packages, remedies, with_status

# The system libraries that wheels most often expect. Each soname maps to its package on Debian and
# Ubuntu, and its package on Fedora. Debian 13 and Ubuntu 24.04 added the ending "t64".
_PACKAGES = {
    "libGL.so.1": ("libgl1", "libglvnd-glx"),
    "libEGL.so.1": ("libegl1", "libglvnd-egl"),
    "libOpenGL.so.0": ("libopengl0", "libglvnd-opengl"),
    "libGLU.so.1": ("libglu1-mesa", "mesa-libGLU"),
    "libvulkan.so.1": ("libvulkan1", "vulkan-loader"),
    "libOpenCL.so.1": ("ocl-icd-libopencl1", "ocl-icd"),
    "libglib-2.0.so.0": ("libglib2.0-0t64", "glib2"),
    "libgthread-2.0.so.0": ("libglib2.0-0t64", "glib2"),
    "libgobject-2.0.so.0": ("libglib2.0-0t64", "glib2"),
    "libX11.so.6": ("libx11-6", "libX11"),
    "libXext.so.6": ("libxext6", "libXext"),
    "libXrender.so.1": ("libxrender1", "libXrender"),
    "libSM.so.6": ("libsm6", "libSM"),
    "libICE.so.6": ("libice6", "libICE"),
    "libxcb.so.1": ("libxcb1", "libxcb"),
    "libxcb-cursor.so.0": ("libxcb-cursor0", "xcb-util-cursor"),
    "libxcb-icccm.so.4": ("libxcb-icccm4", "xcb-util-wm"),
    "libxcb-image.so.0": ("libxcb-image0", "xcb-util-image"),
    "libxcb-keysyms.so.1": ("libxcb-keysyms1", "xcb-util-keysyms"),
    "libxcb-render-util.so.0": ("libxcb-render-util0", "xcb-util-renderutil"),
    "libxcb-shape.so.0": ("libxcb-shape0", "libxcb"),
    "libxcb-xinerama.so.0": ("libxcb-xinerama0", "libxcb"),
    "libxcb-xkb.so.1": ("libxcb-xkb1", "libxcb"),
    "libxkbcommon-x11.so.0": ("libxkbcommon-x11-0", "libxkbcommon-x11"),
    "libxkbcommon.so.0": ("libxkbcommon0", "libxkbcommon"),
    "libdbus-1.so.3": ("libdbus-1-3", "dbus-libs"),
    "libfontconfig.so.1": ("libfontconfig1", "fontconfig"),
    "libfreetype.so.6": ("libfreetype6", "freetype"),
    "libcairo.so.2": ("libcairo2", "cairo"),
    "libpango-1.0.so.0": ("libpango-1.0-0", "pango"),
    "libasound.so.2": ("libasound2t64", "alsa-lib"),
    "libsndfile.so.1": ("libsndfile1", "libsndfile"),
    "libportaudio.so.2": ("libportaudio2", "portaudio"),
    "libgomp.so.1": ("libgomp1", "libgomp"),
    "libgfortran.so.5": ("libgfortran5", "libgfortran"),
    "libatomic.so.1": ("libatomic1", "libatomic"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++"),
    "libnuma.so.1": ("libnuma1", "numactl-libs"),
    "libibverbs.so.1": ("libibverbs1", "libibverbs"),
    "librdmacm.so.1": ("librdmacm1t64", "librdmacm"),
    "libz.so.1": ("zlib1g", "zlib"),
    "libexpat.so.1": ("libexpat1", "expat"),
    "libcrypt.so.1": ("libcrypt1", "libxcrypt-compat"),
    "libsqlite3.so.0": ("libsqlite3-0", "sqlite-libs"),
    "libpq.so.5": ("libpq5", "libpq"),
    "libodbc.so.2": ("libodbc2", "unixODBC"),
    "libmagic.so.1": ("libmagic1t64", "file-libs"),
    "libzbar.so.0": ("libzbar0t64", "zbar-libs"),
    "libusb-1.0.so.0": ("libusb-1.0-0", "libusb1"),
}
# People know FFmpeg better than the names of its libraries.
_FFMPEG = {"avcodec", "avdevice", "avfilter", "avformat", "avutil", "swresample", "swscale"}
_NAME_IT = "name its folder in search= or SAFELOAD_PATH"
_MAX_NAMED = 6  # libraries in a fix. The headline has them all
_VISUAL_CPP = ("msvcp140", "vcruntime140", "vcomp140", "concrt140")


def explain_missing(cause: MissingDependency, verdict: Verdict) -> Problem:
    """Explain missing dependencies, or a missing library that other code asked the loader for.

    The most specific explanation that applies is given:

    1. An installed package lists the file, and the file has been deleted.
    2. The package is a build for another kind of GPU than a package that it requires.
    3. A violated requirement has brought in a package that lacks the library.
    4. The library belongs to another build of an installed package.
    5. All the libraries are installed, but in folders that the system loader does not search.
    6. Some of the libraries are not installed.
    """

    def explanation(names: Sequence[str], state: str, fixes: Fixes, *facts: str) -> Problem:
        start = f"{cause.dependent} needs {by_project(names)}, which " if cause.dependent else ""
        return with_status("missing-dependency", start + state, fixes, *facts)

    absent = cause.absent_names
    for name in (cause.name, *absent):
        if deleted := _deleted_file(name):
            fixes = packages.replace_file(deleted, is_defect_seen=True)
            return explanation([name], f"is gone from {os.path.dirname(deleted)}", fixes)
    if os.path.dirname(cause.name):
        if variable := _variable_behind(cause.name):
            fixes = either(f"set {variable} to the folder under which that file is")
            fact = f"That path starts with the value of {variable}"
            return explanation([cause.name], "was not found", fixes, fact)
        return explanation([cause.name], "was not found", ())

    names = absent or [cause.name]
    not_found = "were not found" if names[1:] else "was not found"
    if absent and (other_build := packages.other_build_behind(verdict.blamed_file)):
        fact, fixes = other_build
        return explanation(names, not_found, fixes, fact)
    if violation := violated_requirement(cause):
        fact = packages.describe_violation(violation)
        return explanation(names, not_found, packages.for_violation(violation), fact)
    for name in absent:
        if peer := _package_whose_other_build_has(name, verdict):
            fact = f"{name} is named like the files of {peer}, but that build lacks it"
            package = packages.package_of(verdict.blamed_file)
            fixes = either(
                f"use a build of {package.name if package else 'it'} for {peer}",
                f"use a build of {peer.name} that has {name}",
            )
            return explanation(names, not_found, fixes, fact)

    others = [path for path in cause.elsewhere if absent or not _is_copy_of(path, cause.name)]
    facts = [f"The system loader would also miss {listed(others)}"] if others else []
    if absent:
        return explanation(absent, not_found, _install_all(absent, cause), *facts)
    path = next((each for each in cause.elsewhere if each not in others), cause.elsewhere[-1])
    state = f"is at {path}, where the system loader does not look"
    return explanation(names, state, remedies.tried(verdict), *facts)


def _is_ffmpegs(name: str) -> bool:
    parsed = loader.parse_name(name)
    return parsed is not None and not _FFMPEG.isdisjoint(parsed.stems)


def by_project(names: Sequence[str]) -> str:
    """List libraries. Those of FFmpeg are one item."""
    of_ffmpeg = list(filter(_is_ffmpegs, names))
    projects = [f"FFmpeg ({packages.first_and_count(of_ffmpeg)})"] if of_ffmpeg else []
    return listed([*projects, *[name for name in names if name not in of_ffmpeg]])


def _variable_behind(path: str) -> str | None:
    """Name the variable whose value a path starts with. Many name the home or working folder."""
    usual = [os.path.abspath(each) for each in ("", os.path.expanduser("~"), *sys.path)]
    folders = {
        name: os.path.join(value, "")
        for name, value in os.environ.items()
        if os.path.isabs(value) and os.path.join(path, "").startswith(os.path.join(value, ""))
    }
    own = [
        name
        for name, folder in folders.items()
        if not any(os.path.join(each, "").startswith(folder) for each in usual)
        and name not in ("OLDPWD", "TMPDIR", "TEMP", "TMP")
    ]
    return max(own, key=lambda name: len(folders[name]), default=None)


def _is_copy_of(path: str, name: str) -> bool:
    return loader.name_key(os.path.basename(path)).startswith(loader.name_key(name))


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
    names = cause.name, *cause.absent
    is_related = any(
        catalog.by_file_name(each) or _is_named_like(each, need.provider) for each in names
    )
    return need if is_related else None


def _package_whose_other_build_has(name: str, verdict: Verdict) -> Package | None:
    """Find a package that a failing wheel uses or requires, and that has files of a like name.

    A conda package that lacks such a file proves nothing, since conda splits projects into parts.
    """
    package = packages.package_of(verdict.blamed_file)
    if catalog.by_file_name(name) or (package and package.kind == "conda"):
        return None
    required = [need.provider for need in requirements.needs_of_file(verdict.blamed_file)]
    for peer in (*packages.peers_of(verdict), *filter(None, required)):
        if _is_named_like(name, peer):
            return peer
    return None


def _is_named_like(name: str, package: Package) -> bool:
    """Say whether a name extends one of a package's, as libc10_cuda.so does libc10.so."""
    stem = loader.name_key(name).partition(".")[0]
    own_stems = [file.name.partition(".")[0] for file in package.files]
    return any(stem == each or stem.startswith(f"{each}_") for each in own_stems)


def install_advice(entry: catalog.Entry | None, name: str, cuda: int | None = None) -> Fixes:
    """Say how to get a library that safeload's own search did not find."""
    if entry:
        return catalog.vendor_of(entry).install_advice(entry, name, cuda, installers.add)
    if from_system := system_advice([name]):
        return either(from_system)
    return either(f"install {name}", _NAME_IT)


def _install_all(names: Sequence[str], cause: MissingDependency) -> Fixes:
    """Say how to install every library that is absent. With several sources, one fix has all."""
    in_catalog = {name: entry for name in names if (entry := catalog.by_file_name(name))}
    of_system = [name for name in names if name not in in_catalog and system_advice([name])]
    parts = _install_from_vendors(in_catalog, cause)
    if of_system:
        parts.append(either(system_advice(of_system)))
    if unknown := [name for name in names if name not in (*in_catalog, *of_system)]:
        wanted = listed(unknown) if len(unknown) <= _MAX_NAMED else "the libraries that are absent"
        otherwise = (
            f"if {'one' if unknown[1:] else 'it'} is installed, {loader.HOW_TO_ADD_A_FOLDER}"
        )
        parts.append(
            either(f"install {wanted}", otherwise if cause.is_loaders_search else _NAME_IT)
        )
    if len(set(parts)) == 1:
        return parts[0]
    # The commands go first, or a sentence would seem to introduce one.
    firsts = dict.fromkeys(each[0] for each in parts)
    return either(fix(*sorted(firsts, key=lambda each: not isinstance(each.lines[0], Command))))


def _install_from_vendors(
    entries: dict[str, catalog.Entry], cause: MissingDependency
) -> list[Fixes]:
    """Say how to get the catalog's libraries of some file names. The wheels share a command."""
    dependent = headers.try_read(cause.dependent) if cause.dependent else None
    cuda = catalog.cuda_of(dependent) if dependent else None
    unmet = (
        [each for each in requirements.needs_of_file(dependent.path) if not each.provider]
        if dependent
        else []
    )
    required: list[str] = []  # the exact releases that the dependent's package asks for
    others: dict[str, str] = {}  # the wheel for each other library that has one

    def note_wheel(name: str, requirement: str) -> Fix:
        others[name] = requirement
        return installers.add(requirement)

    advice = {}
    for name, entry in entries.items():
        vendor = catalog.vendor_of(entry)
        needs = [each for each in unmet if vendor.is_wheel_of(each.requirement.name, entry)]
        if needs:
            required.append(needs[0].specification)
        elif others_tried := _other_majors(name, cause.alternatives):
            # A command would have to guess the major, and a wrong one mixes two CUDAs.
            choice = " or ".join([name, *others_tried])
            advice[name] = either(f"install {choice}, whichever your packages are built for")
        else:
            advice[name] = vendor.install_advice(entry, name, cuda, partial(note_wheel, name))

    if not (required or len(others) > 1 or (others and cause.is_loaders_search)):
        return list(advice.values())
    for_wheels = installers.add(*dict.fromkeys([*required, *others.values()]))
    if others and cause.is_loaders_search:  # the system loader does not look into those wheels
        names = list(others)
        call = f"load_all({names!r})" if names[1:] else f"load({names[0]!r})"
        for_wheels = fix(for_wheels, "then call this first", Command(f"safeload.{call}"))
    return [*[advice[name] for name in advice if name not in others], either(for_wheels)]


def _other_majors(name: str, names: Sequence[str]) -> list[str]:
    """Pick the file names that are for another major of the same library of the catalog."""
    entry, major = catalog.by_file_name(name), catalog.release_order(name)[:1]
    same_library = [each for each in dict.fromkeys(names) if catalog.by_file_name(each) is entry]
    return [each for each in same_library if catalog.release_order(each)[:1] not in (major, ())]


def _deleted_file(name: str) -> str | None:
    """Find a file of this name or path that a package has recorded, and that is gone."""
    key = loader.name_key(name)
    for package in wheels.installed():
        for file in package.files:
            if (key == file.name or name == file.path) and not os.path.exists(file.path):
                return file.path
    return None


def system_advice(names: Sequence[str]) -> str | None:
    """Say how to install well-known system libraries. A name may be a short one."""
    if any(loader.name_key(name).startswith(_VISUAL_CPP) for name in names):
        return "install Microsoft's Visual C++ Redistributable"
    spellings = {*names, *[f"lib{name}.so" for name in names]}
    sonames = [each for each in _PACKAGES if {each, each.rpartition(".")[0]} & spellings]
    pairs = [_PACKAGES[each] for each in sonames]
    pairs += [("ffmpeg", "ffmpeg-free") for name in names if _is_ffmpegs(name)]
    if not pairs:
        return None
    debian, fedora = (" ".join(dict.fromkeys(each)) for each in zip(*pairs, strict=True))
    older = " (without t64 before Debian 13 and Ubuntu 24.04)" if "t64" in debian else ""
    return f"install {debian} on Debian or Ubuntu{older}, or {fedora} on Fedora"
