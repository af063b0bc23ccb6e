"""How to change an installed package.

There are commands for pip and for uv, and the tests run each of them. A command names its
environment, so that it runs as printed in any folder. It fetches before it replaces, so a failure
loses nothing. For any other installer, and wherever a command could pick the wrong source, the
fix is a sentence.
"""

from __future__ import annotations

import csv
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from ..base import files, paths
from ..base.problems import Command, Fix, fix
from ..base.record import Record
from ..base.text import listed, shell_command
from . import owners, system_packages
from .packages import Package, is_valid_name, prefixes_of, sites_in

_WHEEL_INSTALLERS = ("", "pip", "uv", "uv-pixi", "poetry", "pdm")  # the first word of INSTALLER
_LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock")


def reinstall(package: Package, trusts_cache: bool = False) -> Fix:
    """Say how to install the same build again."""
    package = _as_installed(package)
    if package.kind == "conda":
        return _reinstall_from_conda(package)
    installer, origin = _installer_of(package), _origin_of(package)
    is_wheel_file = origin and origin.endswith(".whl") and os.path.isfile(origin)
    if origin and not (installer and is_wheel_file):  # an index may have a stranger's namesake
        return fix(f"install {package} again from its own source, {origin}")
    wanted = f"{package.name}=={package.version}"
    if "+" in package.version and not origin:  # no record names the index that has such a build
        return fix(f"reinstall {wanted}, from the index that it came from")
    if command := installer and installer.reinstall(package, origin or wanted, trusts_cache):
        return command
    system_fix = reinstall_system_file(package.files[0].path) if package.files else None
    return system_fix or _in_words("reinstall", wanted, package)


def change_version(package: Package, specifier: str = "") -> Fix:
    """Say how to get the version that a specifier such as "<2" asks for, or else the newest."""
    package = _as_installed(package)
    wanted = package.name + specifier if specifier else f"a newer {package.name}"
    if origin := _origin_of(package):
        return fix(f"install {wanted} from its own source, {origin}")
    if "+" in package.version:
        return fix(f"install {wanted}, from the index that {package} came from")
    installer = _installer_of(package)
    if installer and installer.lock_file:
        return fix(f"require {wanted} in the project that {installer.lock_file} locks")
    if command := installer and installer.change_version(package, specifier):
        return command
    return _in_words("install", wanted, package)


def add(*requirements: str) -> Fix:
    """Say how to install more wheels for this Python."""
    installer = _wheel_installer(sysconfig.get_path("platlib"), "")
    if installer is None:
        return fix(f"install {listed(requirements)} in the program's environment")
    if installer.lock_file:
        project = f"the project that {installer.lock_file} locks"
        return fix(f"require {listed(requirements)} in {project}")
    return fix(installer.command("install", *requirements))


def keep_only(kept: Package, others: Sequence[Package]) -> Fix:
    """Say how to uninstall the packages that share files with one, and to restore those files."""
    if any(_as_installed(each).kind == "conda" for each in (kept, *others)):
        # conda would also remove every package that requires one of them.
        names = [each.name for each in (kept, *others)]
        return fix(f"update {listed(names)} in one command, so that they come from one release")
    restoring, installer = reinstall(kept, trusts_cache=True), _installer_of(_as_installed(kept))
    names = [each.name for each in others]
    is_one_tools = all(_installer_of(_as_installed(each)) == installer for each in others)
    has_commands = all(isinstance(line, Command) for line in restoring.lines)
    if installer and is_one_tools and has_commands and not installer.target:
        # The first reinstall shows that the package can be had, before anything is removed.
        removal = installer.command("uninstall", *([] if installer.is_uv else ["--yes"]), *names)
        return fix(f"keep only {kept.name}", _in_turn(*restoring.lines, removal, *restoring.lines))
    return fix(f"uninstall {listed(names)}, and then restore {kept.name}", restoring)


def get_for_this_python(package: Package) -> Fix:
    """Say how to replace a wheel that was built for another Python, processor or system."""
    if _environment_around(package.root)[1] != sys.executable:
        return fix(f"take {package.root} off the module path: it is another Python's folder")
    if origin := _origin_of(package):
        return fix(f"install a build of {package.name} for this Python, in place of {origin}")
    return reinstall(package)


def reinstall_system_file(path: str) -> Fix | None:
    """Say how to restore a file, if a package of Debian or Ubuntu has it."""
    name = system_packages.debian_package_of(path)
    return fix(f"reinstall the system's package {name}") if name else None


def _reinstall_from_conda(package: Package) -> Fix:
    """conda installs hard links into its cache, so a damaged file is damaged there too."""
    record = _json_object(files.contents(package.conda_record or ""))
    exact = "=".join(map(str, filter(None, [package.name, package.version, record.get("build")])))
    channel = str(record.get("channel") or "").removesuffix(f"/{record.get('subdir')}")
    channel = re.sub(r"/t/[^/]+", "", _without_credentials(channel)) or "its channel"
    return fix(
        f"reinstall {exact} from {channel} in {package.root}, with a clean package cache, "
        "since the cached copy may be a link to the same file"
    )


def _in_words(verb: str, wanted: str, package: Package) -> Fix:
    installer = _installer_of(package)
    if installer and installer.target:
        return fix(f"install the packages of {package.root} into a new folder, with {wanted}")
    tool = "conda or its kin" if package.kind == "conda" else "the tool that installed it"
    return fix(f"{verb} {wanted} in {package.root}, with {tool}")


# pip and uv


class _Installer(Record):
    """pip or uv, with the options that select one folder of wheels."""

    program: tuple[str, ...]
    options: tuple[str, ...] = ()
    target: bool = False  # the folder is no environment's, and was filled with --target
    lock_file: str | None = None  # of the project that manages the environment

    @property
    def is_uv(self) -> bool:
        return self.program[0] == "uv"

    def command(self, verb: str, *words: str) -> Command:
        return Command(shell_command(*self.program, verb, *self.options, *words))

    def reinstall(self, package: Package, requirement: str, trusts_cache: bool) -> Fix | None:
        # uv installs hard links into its cache, so a damaged file is damaged there too. A newer uv
        # keeps a cached file for as long as an environment links to it, so the cleaning comes last.
        avoids_cache = self.is_uv and not trusts_cache
        options = ["--force-reinstall", "--no-deps", *(["--no-cache"] if avoids_cache else [])]
        command = self._replace_package(
            package, *options, *self._locked_index(package), requirement
        )
        if command and avoids_cache:
            return _in_turn(command, Command(shell_command("uv", "cache", "clean", package.name)))
        return fix(command) if command else None

    def change_version(self, package: Package, specifier: str) -> Fix | None:
        words = [package.name + specifier]
        if not specifier:  # uv's --upgrade would upgrade all the package's requirements too
            words[:0] = ["--upgrade-package", package.name] if self.is_uv else ["--upgrade"]
        command = self._replace_package(package, *words)
        return fix(command) if command else None

    def _replace_package(self, package: Package, *words: str) -> Command | None:
        if not self.target:
            return self.command("install", *words)
        # Only --upgrade replaces anything in a --target, and it deletes whole top-level folders.
        if _shares_a_folder(package):
            return None
        flags = "--upgrade", "--force-reinstall", "--no-deps"
        return self.command("install", *flags, *[each for each in words if each not in flags])

    def _locked_index(self, package: Package) -> list[str]:
        """Return the option for the index that uv.lock names for a package."""
        lock = files.contents(self.lock_file or "").decode(errors="replace").replace("\r", "")
        entry = f'name = "{package.key}"\nversion = "{package.version}"\nsource = {{ registry = "'
        index = lock.partition(entry)[2].partition('"')[0]
        return ["--index-url", _without_credentials(index)] if "://" in index else []


def _in_turn(*commands: str) -> Fix:
    if sys.platform == "win32":  # PowerShell 5.1 has no `&&`
        return fix(*commands)
    return fix(Command(" && ".join(commands)))


def _installer_of(package: Package) -> _Installer | None:
    """Return the tool for a package, if that is pip or uv."""
    tool = _recorded_tool(package)
    is_wheel = package.kind == "wheel" and tool in _WHEEL_INSTALLERS
    # A command might take an invalid name for an option.
    if is_wheel and is_valid_name(package.name) and _info_file(package, "RECORD"):
        return _wheel_installer(package.root, tool)
    return None


def _wheel_installer(folder: str, tool: str) -> _Installer | None:
    """Choose the tool for a folder of wheels. `tool` has installed the package in question."""
    prefix, python, is_target = _environment_around(folder)
    is_users = paths.real(folder) == paths.real(site.getusersitepackages())
    is_systems = any(map(os.path.exists, files.expand(prefix, "lib/python*/EXTERNALLY-MANAGED")))
    is_pixis = os.path.exists(os.path.join(prefix, "conda-meta", "pixi"))
    versions = re.findall(r"[/\\]python(\d)\.(\d+)t?[/\\]", folder)
    if is_target and any(tuple(map(int, each)) != sys.version_info[:2] for each in versions):
        return None  # the folder is another Python's
    if is_users or ((is_systems or is_pixis) and not is_target):
        return None

    options = ("--target", folder) if is_target else ()
    lock_file = None if is_target else _lock_file_of(prefix)
    has_pip = any(os.path.isdir(os.path.join(each, "pip")) for each in sites_in(prefix))
    is_made_by_uv = b"\nuv = " in files.contents(os.path.join(prefix, "pyvenv.cfg"))
    if tool == "uv" or (is_made_by_uv and not (tool == "pip" and has_pip)):
        return _Installer(("uv", "pip"), ("--python", python, *options), is_target, lock_file)
    program = (python, "-m", "pip") if has_pip else ("pip", "--python", python)
    return _Installer(program, options, is_target, lock_file)


def _environment_around(folder: str) -> tuple[str, str, bool]:
    """Return the prefix and the Python for a folder of wheels, and whether it is a --target."""
    own_folders = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    if paths.real(folder) in map(paths.real, [*own_folders, site.getusersitepackages()]):
        return sys.prefix, sys.executable, False
    versioned = os.path.basename(os.path.dirname(folder))  # as in lib/python3.12/site-packages
    for prefix in prefixes_of(folder):
        for name in (f"bin/{versioned}", "bin/python", "Scripts/python.exe", "python.exe"):
            python = os.path.normpath(os.path.join(prefix, name))
            if os.path.isfile(python):
                return prefix, python, False
    return sys.prefix, sys.executable, True


def _lock_file_of(prefix: str) -> str | None:
    # pipenv keeps its environments elsewhere, and notes the project's folder in each.
    noted = os.fsdecode(files.contents(os.path.join(prefix, ".project"))).strip()
    lock_files = [os.path.join(noted or os.path.dirname(prefix), name) for name in _LOCK_FILES]
    return next(filter(os.path.isfile, lock_files), None)


# Reading records


def _as_installed(package: Package) -> Package:
    """Return conda's record of a package, if conda has installed its .dist-info."""
    if package.kind == "wheel" and package.files and _recorded_tool(package) == "conda":
        owner = owners.installer_of(package.files[0].path)
        return owner.package if owner else package
    return package


def _recorded_tool(package: Package) -> str:
    text = _info_file(package, "INSTALLER").decode("utf-8", "replace")
    return next(iter(text.lower().split()), "")


def _origin_of(package: Package) -> str | None:
    """Return the path or the URL that a wheel was installed from, if that was no index."""
    url = _json_object(_info_file(package, "direct_url.json")).get("url")
    if package.kind != "wheel" or not isinstance(url, str):
        return None
    if not url.startswith("file:"):
        return _without_credentials(url)
    path = unquote(urlsplit(url).path)
    return os.path.normpath(path.lstrip("/") if sys.platform == "win32" else path)


def _without_credentials(url: str) -> str:
    """Drop a URL's user, password and query."""
    return re.sub(r"://(?!git@)[^/]*@", "://", url.partition("?")[0])


def _shares_a_folder(package: Package) -> bool:
    """Say whether a wheel's top folders, such as nvidia/ or bin/, hold files of others."""
    rows = csv.reader(_info_file(package, "RECORD").decode(errors="replace").splitlines())
    own = {row[0].replace("../", "") for row in rows if row}
    for top in {relative.partition("/")[0] for relative in own}:
        for path in files.under(os.path.join(package.root, top)):
            relative = os.path.relpath(path, package.root).replace(os.sep, "/")
            if relative not in own and "__pycache__" not in relative and ".dist-info" not in top:
                return True
    return False


def _info_file(package: Package, name: str) -> bytes:
    return files.contents(os.path.join(package.info, name)) if package.info else b""


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}
