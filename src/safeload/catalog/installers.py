"""The commands that change an installed package, for the tool that manages the package.

`_installer_of` chooses the tool from the package's records. Each command names the environment, so
that it runs as printed in any folder. Where no command can be trusted, the result is a sentence.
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
from ..base.record import Record
from ..base.text import listed, shell_command
from . import owners
from .packages import Package, is_valid_name, prefixes_of, sites_in

_WHEEL_INSTALLERS = ("", "pip", "uv", "uv-pixi", "poetry", "pdm")  # the first word of INSTALLER
_OTHER_LOCK_FILES = ("poetry.lock", "pdm.lock", "Pipfile.lock")
_CONDA_TOOL = re.compile(rb"^# cmd: .*?\b(micromamba|mamba|conda)(?:\.exe)? [a-z]+ ", re.MULTILINE)
_REMOVE_FOLDER = ("rmdir", "/s", "/q") if sys.platform == "win32" else ("rm", "-r")
_WITH_CREDENTIALS = "with the credentials that it needs"


class _Command(str):
    """Text that a shell can run. Any other text is a sentence, and must never follow `&&`."""


def _run(*words: str) -> _Command:
    return _Command(shell_command(*words))


def _in_turn(*steps: str) -> str:
    if all(isinstance(step, _Command) for step in steps):
        return _Command(" && ".join(steps))
    return ", then ".join(steps)


def _with_remark(command: str, remark: str | None) -> str:
    """Add what the user must supply. A shell refuses the brackets, so nothing runs without it."""
    return f"{command} ({remark})" if remark else command


def reinstall(package: Package) -> str:
    """Say how to install the same build of a package again."""
    package = _as_installed(package)
    return _installer_of(package).reinstall(package)


def change_version(package: Package, specifier: str = "") -> str:
    """Say how to get the version that a specifier such as "<2" asks for, or else the newest."""
    package = _as_installed(package)
    if origin := _Origin.of(package):  # an index may have a stranger's package of that name
        return f"install {_wanted(package, specifier)} from its own source, {origin.location}"
    return _installer_of(package).change_version(package, specifier)


def add(*requirements: str) -> str:
    """Say how to install more wheels for this Python."""
    return _wheel_installer(sysconfig.get_path("platlib"), None).add(*requirements)


def keep_only(kept: Package, others: Sequence[Package]) -> str:
    """Say how to uninstall the packages that share files with one, and to restore those files."""
    removals = [_installer_of(each).remove(each) for each in map(_as_installed, others)]
    return _in_turn(*removals, reinstall(kept))


def get_for_this_python(package: Package) -> str:
    """Say how to replace a wheel that was built for another Python, processor or system."""
    if _environment_around(package.root)[1] != sys.executable:
        return f"take {package.root} off the module path, since that is another Python's folder"
    if origin := _Origin.of(package):
        return f"install a build of {package.name} for this Python, in place of {origin.location}"
    return reinstall(package)


def reinstall_system_file(path: str) -> str | None:
    """Return the command that restores a file, if a package of Debian or Ubuntu has it."""
    real_path = paths.real(path)
    if not real_path.startswith(("/usr/", "/lib")):
        return None
    # /lib is a link to /usr/lib, and a package may list either.
    lines = {b"\n%s\n" % os.fsencode(each) for each in (real_path, real_path.removeprefix("/usr"))}
    for listing in files.expand("/var/lib/dpkg/info", "*.list"):
        listed = files.contents(listing)
        if any(line in listed for line in lines):
            name = os.path.basename(listing).removesuffix(".list")
            return _run("apt-get", "install", "--reinstall", name)
    return None


# Which tool manages a package


def _as_installed(package: Package) -> Package:
    """Return conda's record of a package, if conda has installed its .dist-info."""
    if package.kind == "wheel" and package.files and _recorded_tool(package) == "conda":
        owner = owners.installer_of(package.files[0].path)
        return owner.package if owner else package
    return package


def _recorded_tool(package: Package) -> str:
    text = _info_file(package, "INSTALLER").decode("utf-8", "replace")
    return next(iter(text.lower().split()), "")


def _installer_of(package: Package) -> _Installer:
    if not is_valid_name(package.name):  # a command might take it for an option
        return _Installer(package.root)
    if package.kind == "conda":
        return _Pixi.of(package.root) or _Conda.of(package.root)
    if _recorded_tool(package) in _WHEEL_INSTALLERS and _info_file(package, "RECORD"):
        return _wheel_installer(package.root, package)
    return _System(package.root)


def _wheel_installer(folder: str, package: Package | None) -> _Installer:
    """Choose the tool for a folder of wheels: for one of its packages, or else for a new one."""
    prefix, python, options = _environment_around(folder)
    tool, is_target = _recorded_tool(package) if package else "", "--target" in options
    is_systems = any(map(os.path.exists, files.expand(prefix, "lib/python*/EXTERNALLY-MANAGED")))
    if is_systems and not is_target:
        if not tool:
            return _System(folder)
        options += ("--break-system-packages",)  # the package was installed with it too

    has_pip = any(os.path.isdir(os.path.join(each, "pip")) for each in sites_in(prefix))
    is_made_by_uv = b"\nuv = " in files.contents(os.path.join(prefix, "pyvenv.cfg"))
    pip: _Pip
    if tool == "uv" or (is_made_by_uv and not (tool == "pip" and has_pip)):
        pip = _Uv(folder, ("uv", "pip"), ("--python", python, *options))
    elif has_pip or is_systems:
        pip = _Pip(folder, (python, "-m", "pip"), options)
    else:
        pip = _Pip(folder, ("pip", "--python", python), options)
    return pip if is_target else _project_around(prefix, pip, package) or pip


def _environment_around(folder: str) -> tuple[str, str, tuple[str, ...]]:
    """Return the prefix and the Python for a folder of wheels, and the options that select it."""
    own_folders = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    if paths.real(folder) in map(paths.real, own_folders):
        return sys.prefix, sys.executable, ()
    if paths.real(folder) == paths.real(site.getusersitepackages()):
        return sys.prefix, sys.executable, ("--user",)
    versioned = os.path.basename(os.path.dirname(folder))  # as in lib/python3.12/site-packages
    for prefix in prefixes_of(folder):
        for name in (f"bin/{versioned}", "bin/python", "Scripts/python.exe", "python.exe"):
            python = os.path.normpath(os.path.join(prefix, name))
            if os.path.isfile(python):
                return prefix, python, ()
    return sys.prefix, sys.executable, ("--target", folder)


def _project_around(prefix: str, pip: _Pip, package: Package | None) -> _Installer | None:
    """Return the tool of the project whose lock file manages an environment, if one does."""
    if pixi := _Pixi.of(prefix):
        return pixi
    # pipenv keeps its environments elsewhere, and notes the project's folder in each.
    noted = os.fsdecode(files.contents(os.path.join(prefix, ".project"))).strip()
    project = noted or os.path.dirname(prefix)

    lock_file = os.path.join(project, "uv.lock")
    lock = files.contents(lock_file).decode(errors="replace").replace("\r", "")
    is_locked = package is None or f'\nname = "{package.key}"' in lock
    if lock and is_locked and os.path.basename(prefix) == ".venv":
        return _UvProject(f"the project that {lock_file} locks", project, lock, pip)
    for name in _OTHER_LOCK_FILES:
        if os.path.isfile(os.path.join(project, name)):
            return _OtherProject(f"the project that {os.path.join(project, name)} locks", pip)
    if package and _recorded_tool(package) in ("poetry", "pdm"):
        return _OtherProject(f"the {_recorded_tool(package)} project of {prefix}", pip)
    return None


# The tools


class _Installer(Record):
    """A tool that safeload does not know. Each subclass has the commands of one that it does."""

    place: str  # where the packages are, for a sentence

    def reinstall(self, package: Package) -> str:
        return f"install the package again in {self.place}, with the tool that installed it"

    def change_version(self, package: Package, specifier: str) -> str:
        return f"get {_wanted(package, specifier)} with the tool that installed it in {self.place}"

    def add(self, *requirements: str) -> str:
        return f"install {listed(requirements)} in a virtual environment"

    def remove(self, package: Package) -> str:
        return f"uninstall {package.name} from {self.place}"


class _System(_Installer):
    """The system's package manager, or any other tool whose files pip must not replace."""

    def reinstall(self, package: Package) -> str:
        path = package.files[0].path if package.files else package.info or ""
        if _recorded_tool(package) == "rpm" and os.path.exists("/usr/bin/dnf"):
            return _run("dnf", "reinstall", path)
        return reinstall_system_file(path) or super().reinstall(package)


class _Pip(_Installer):
    program: tuple[str, ...]
    options: tuple[str, ...]  # those that select the environment

    def _command(self, verb: str, *words: str) -> str:
        return _run(*self.program, verb, *self.options, *words)

    def reinstall(self, package: Package) -> str:
        origin = _Origin.of(package)
        if origin and origin.is_gone:
            return f"install {package} again from its source, which is no longer {origin.location}"
        words = origin.arguments(package) if origin else [f"{package.name}=={package.version}"]
        command = self._replace_package(package, "--force-reinstall", "--no-deps", *words)
        if origin:
            return _with_remark(command, _WITH_CREDENTIALS if origin.had_credentials else None)
        return self._with_index(command, package)

    def change_version(self, package: Package, specifier: str) -> str:
        words = [package.name + specifier] if specifier else ["--upgrade", package.name]
        return self._with_index(self._replace_package(package, *words), package)

    def _with_index(self, command: str, package: Package) -> str:
        """The default index has no local version such as 2.5.1+cpu, and no record names another."""
        is_needed = "+" in package.version and "--index-url" not in self.options
        return _with_remark(
            command, "with the --index-url that it came from" if is_needed else None
        )

    def _replace_package(self, package: Package, *words: str) -> str:
        if "--target" not in self.options:
            return self._command("install", *words)
        # Only --upgrade replaces anything in a --target, and it deletes whole top-level folders.
        if _shares_a_folder(package):
            return f"install the packages of {self.place} into a new folder, with {words[-1]}"
        return self._command(
            "install", *dict.fromkeys(["--upgrade", "--force-reinstall", "--no-deps", *words])
        )

    def add(self, *requirements: str) -> str:
        return self._command("install", *requirements)

    def remove(self, package: Package) -> str:
        if "--target" in self.options:
            return super().remove(package)
        options = [each for each in self.options if each != "--user"]
        return _run(*self.program, "uninstall", *options, "--yes", package.name)


class _Uv(_Pip):
    def _replace_package(self, package: Package, *words: str) -> str:
        if words[0] == "--upgrade":  # which in uv would upgrade all its requirements too
            words = ("--upgrade-package", package.name, package.name)
        command = self._command("install", *words)
        return _after_cleaning_uv(package, command) if "--force-reinstall" in words else command

    def remove(self, package: Package) -> str:
        return self._command("uninstall", package.name)


class _UvProject(_Installer):
    folder: str
    lock: str  # the text of uv.lock
    pip: _Pip

    @property
    def _has_options(self) -> bool:
        """Whether the project has extras or groups, whose packages `uv sync` may leave out."""
        return "provides-extras" in self.lock or "requires-dev" in self.lock

    def _sync(self, *words: str) -> str:
        return _run("uv", "sync", "--project", self.folder, "--inexact", *words)

    def reinstall(self, package: Package) -> str:
        if not self._has_options:
            command = self._sync("--frozen", "--reinstall-package", package.name)
            return _after_cleaning_uv(package, command)
        # Install the locked version directly, from the index that the lock file names.
        entry = f'name = "{package.key}"\nversion = "{package.version}"\nsource = {{ registry = "'
        index = self.lock.partition(entry)[2].partition('"')[0]
        options = ("--index-url", _without_credentials(index)) if "://" in index else ()
        return self.pip._replace(options=self.pip.options + options).reinstall(package)

    def change_version(self, package: Package, specifier: str) -> str:
        if specifier:
            return self.add(package.name + specifier)
        remark = "with your usual --extra or --group" if self._has_options else None
        return _with_remark(self._sync("--upgrade-package", package.name), remark)

    def add(self, *requirements: str) -> str:
        return _run("uv", "add", "--project", self.folder, *requirements)


class _OtherProject(_Installer):
    """A project of Poetry, PDM or pipenv. Installing the locked version again is safe."""

    pip: _Pip

    def reinstall(self, package: Package) -> str:
        return self.pip.reinstall(package)

    def change_version(self, package: Package, specifier: str) -> str:
        return self.add(_wanted(package, specifier))

    def add(self, *requirements: str) -> str:
        return f"require {listed(requirements)} in {self.place}"


class _Conda(_Installer):
    tool: str

    @classmethod
    def of(cls, prefix: str) -> _Conda:
        """Take the tool that has changed an environment last."""
        tools = _CONDA_TOOL.findall(files.contents(os.path.join(prefix, "conda-meta", "history")))
        return cls(prefix, tools[-1].decode() if tools else "conda")

    def _command(self, verb: str, *words: str) -> str:
        return _run(self.tool, verb, "--yes", "--prefix", self.place, *words)

    def reinstall(self, package: Package) -> str:
        record = _conda_record(package)
        channel, has_token = _channel_options(record)
        exact = "=".join(
            map(str, filter(None, [package.name, package.version, record.get("build")]))
        )
        if self.tool == "conda":
            commands = [self._command("install", "--force-reinstall", "--no-deps", *channel, exact)]
        else:  # mamba's --force-reinstall fetches nothing, and loses a package that is not cached
            commands = [
                self.remove(package),
                self._command("install", "--no-deps", *channel, exact),
            ]
        command = _in_turn(*_removal_from_cache(package), *commands)
        return _with_remark(command, _WITH_CREDENTIALS if has_token else None)

    def change_version(self, package: Package, specifier: str) -> str:
        channel, _ = _channel_options(_conda_record(package))
        verb = "install" if specifier else "update"
        return self._command(verb, *channel, package.name + specifier)

    def remove(self, package: Package) -> str:
        return self._command("remove", "--force", package.name)


class _Pixi(_Installer):
    manifest: str
    environment: str

    @classmethod
    def of(cls, prefix: str) -> _Pixi | None:
        facts = _json_object(files.contents(os.path.join(prefix, "conda-meta", "pixi")))
        if "manifest_path" not in facts:
            return None
        manifest, name = str(facts["manifest_path"]), str(facts.get("environment_name", "default"))
        return cls(f"the project of {manifest}", manifest, name)

    def _command(self, verb: str, *words: str) -> str:
        return _run("pixi", verb, "--manifest-path", self.manifest, *words)

    def reinstall(self, package: Package) -> str:
        cleaning = _removal_from_cache(package)
        if package.kind == "wheel":
            cleaning = [_run("pixi", "clean", "cache", "--pypi", "--yes")]
        words = f"--environment={self.environment}", "--frozen", package.name
        return _in_turn(*cleaning, self._command("reinstall", *words))

    def change_version(self, package: Package, specifier: str) -> str:
        if not specifier:
            return self._command("update", package.name)
        requirement = package.name + specifier
        return (
            self.add(requirement) if package.kind == "wheel" else self._command("add", requirement)
        )

    def add(self, *requirements: str) -> str:
        return self._command("add", "--pypi", *requirements)


# Where a package came from


class _Origin(Record):
    """The folder, file or repository that a wheel was installed from, if that was no index."""

    url: str  # without credentials
    had_credentials: bool
    fields: dict[str, Any]  # of direct_url.json

    @classmethod
    def of(cls, package: Package) -> _Origin | None:
        fields = _json_object(_info_file(package, "direct_url.json"))
        if package.kind != "wheel" or not isinstance(fields.get("url"), str):
            return None
        url = _without_credentials(fields["url"])
        return cls(url, url != fields["url"], fields)

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")

    @property
    def location(self) -> str:
        """The path, or else the URL."""
        if not self.is_local:
            return self.url
        path = unquote(urlsplit(self.url).path)
        return os.path.normpath(path.lstrip("/") if sys.platform == "win32" else path)

    @property
    def is_gone(self) -> bool:
        return self.is_local and not os.path.exists(self.location)

    def arguments(self, package: Package) -> list[str]:
        """Return the arguments with which pip and uv install from here again."""
        match self.fields:
            case {"dir_info": {"editable": True}}:
                return ["--editable", self.location]
            case {"vcs_info": {"vcs": system, "commit_id": commit}}:
                url = f"{system}+{self.url}@{commit}"
            case _:
                url = self.url
        if subdirectory := self.fields.get("subdirectory"):
            url += f"#subdirectory={subdirectory}"
        return [f"{package.name} @ {url}"]


def _without_credentials(url: str) -> str:
    """Drop a URL's user, password and query."""
    return re.sub(r"://(?!git@)[^/]*@", "://", url.partition("?")[0])


def _channel_options(record: dict[str, Any]) -> tuple[list[str], bool]:
    """Return the options that name a conda package's channel, and whether a token was dropped."""
    channel = str(record.get("channel") or "").removesuffix(f"/{record.get('subdir')}")
    public = re.sub(r"/t/[^/]+", "", _without_credentials(channel))
    return ["--channel", public] if public[:1].isalnum() else [], public != channel


# Caches. conda and uv install hard links into theirs, so a damaged file is damaged there too.


def _removal_from_cache(package: Package) -> list[str]:
    record = _conda_record(package)
    folder = str(record.get("extracted_package_dir"))
    is_own = os.path.basename(folder) == f"{package.name}-{package.version}-{record.get('build')}"
    if is_own and os.path.isabs(folder) and os.access(folder, os.W_OK):
        return [_run(*_REMOVE_FOLDER, folder)]
    return []


def _after_cleaning_uv(package: Package, command: str) -> str:
    return _in_turn(_run("uv", "cache", "clean", package.name), command)


# Reading records


def _wanted(package: Package, specifier: str) -> str:
    return package.name + specifier if specifier else f"a newer {package.name}"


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


def _conda_record(package: Package) -> dict[str, Any]:
    return _json_object(files.contents(package.conda_record or ""))


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}
