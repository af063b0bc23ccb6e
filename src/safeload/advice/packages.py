"""Which packages have a part in a failure, and what to do about those."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES

from ..base import files
from ..base.causes import InitRaised, UndefinedSymbol
from ..base.problems import Fix, Fixes, Problem, either, fix
from ..base.text import listed, numbers_in
from ..catalog import installers, owners, requirements, wheels
from ..catalog.packages import Package, RecordedFile
from ..catalog.requirements import Need
from ..engine.verdict import Verdict
from ..system import headers, loader
from ..system.binary import BadBinary, Binary

_OTHER_TARGETS = {"wrong-architecture": "processor", "other-format": "system"}
_WHEEL_TAG = re.compile(r"^Tag: *(\S+)", re.MULTILINE)


def package_of(path: str) -> Package | None:
    """Return the package that has installed a file."""
    owner = owners.installer_of(path)
    return owner.package if owner else None


# The failing file's package, and its peers: the other packages that the file uses


def dependencies_of(verdict: Verdict) -> list[Binary]:
    """List the files that the failing file is bound to, other than the C and C++ runtimes."""
    bindings = verdict.plan.bindings if verdict.plan else ()
    providers = [each for dependent, each in bindings if dependent.path == verdict.blamed_file]
    return [each for each in providers if not loader.is_runtime(each.name)]


def peers_of(verdict: Verdict) -> list[Package]:
    """List the other packages that the failing file is bound to, or that its init has imported."""
    if isinstance(verdict.symptom, InitRaised):
        peers = _imported_by_init(verdict.symptom)
    else:
        peers = list(filter(None, [package_of(each.path) for each in dependencies_of(verdict)]))
    own = package_of(verdict.blamed_file)
    return list({each.key: each for each in peers if not own or each.name != own.name}.values())


def _imported_by_init(failure: InitRaised) -> list[Package]:
    """List the native packages that an extension module's init function has imported.

    The import of a module that is already loaded leaves no trace. But the package's libraries are
    in the process, and the extension's file holds the name of the module or of a library.
    """
    loaded, image = set(map(files.identity, failure.loaded)) - {None}, files.contents(failure.file)

    def is_named(package: Package) -> bool:
        names = [
            *package.modules(),
            *[file.name for file in package.files if not file.is_extension],
        ]
        choices = b"|".join(re.escape(os.fsencode(name)) for name in names)
        return bool(names and re.search(rb"(?<![\w/.])(%s)[.\0]" % choices, image))

    return [
        package
        for package in wheels.installed()
        if any(files.identity(file.path) in loaded for file in package.files) and is_named(package)
    ]


# Packages that do not fit each other


def describe_violation(need: Need) -> str:
    """Quote a violated requirement."""
    return f"{need.dependent} requires {need.specification}, and {need.provider} is installed"


def for_violation(need: Need) -> Fixes:
    """Say how to meet a violated requirement."""
    assert need.provider is not None
    return either(
        installers.change_version(need.provider, str(need.requirement.specifier)),
        f"install the {need.dependent.name} that was built for {need.provider}",
    )


def other_build_behind(path: str) -> tuple[str, Fixes] | None:
    """Give the fact and the fixes, if a file's package requires a package of another build."""
    for need in requirements.needs_of_file(path):
        if need.provider and need.provider.files and need.joins_other_builds:
            own, peer = need.dependent, need.provider
            own_build, peers_build = map(requirements.build_of, (own, peer))
            return f"{own} is a {own_build} build, and {peer} is a {peers_build} build", either(
                f"install the {peers_build} build of {own.name}",
                f"install the {own_build} build of {peer.name}",
            )
    return None


def change_either_side(path: str, peers: Sequence[Package], is_coupled: bool = False) -> Fixes:
    """Say how to make a file's package and its peers fit. Either side may be changed.

    A module `is_coupled` to its peers if its init function tests them. Then each release fits only
    the peers of its own time, so the peers are upgraded with it.
    """
    package, keys = package_of(path), [peer.key for peer in peers]
    if package is None or not peers:
        return ()
    needs = [
        each
        for each in requirements.needs_of_file(path)
        if each.provider and each.provider.key in keys
    ]
    for need in needs:
        if need.is_violated:
            return for_violation(need)
    own_side = fix(
        f"get a build of {package.name} for {listed(peers)}", installers.change_version(package)
    )
    if is_coupled:
        upgrades = map(installers.change_version, (*peers, package))
        own_side = fix(
            f"upgrade {listed(each.name for each in (package, *peers))} together", *upgrades
        )
    peers_side = fix(f"get the {listed(each.name for each in peers)} that {package} was built for")
    if older := next(filter(None, map(_back_to_required_major, needs)), None):
        peers_side = fix(peers_side, older)
    return own_side, peers_side


def _back_to_required_major(need: Need) -> Fix | None:
    """Return the command that goes back one major, if the requirement starts in that major."""
    assert need.provider is not None
    minimums = [each.version for each in need.requirement.specifier if each.operator == ">="]
    installed = numbers_in(need.provider.version)
    if minimums and installed and numbers_in(max(minimums, key=numbers_in))[0] == installed[0] - 1:
        return installers.change_version(need.provider, f"<{installed[0]}")
    return None


# Bad files


def replace_file(path: str, is_defect_seen: bool) -> Fixes:
    """Say how to replace a file that is defective, or that only crashes.

    Installing the same bytes again would not help. And a crash alone does not prove any damage.
    """
    owner = owners.installer_of(path)
    is_intact = owner.file.is_as_recorded() if owner else None
    if owner and is_intact:
        return either(
            f"the file is just as {owner.package} shipped it, so use another version or build"
        )
    if is_intact is None and not is_defect_seen:
        return either("use another version or build of it")
    if owner:
        return either(installers.reinstall(owner.package))
    return either(installers.reinstall_system_file(path) or "replace the file with a sound copy")


def describe_foreign_build(path: str) -> str | None:
    """Say what a file's wheel was built for, if the tags show that this is not this Python."""
    owner = owners.installer_of(path)
    if owner is None or owner.package.kind != "wheel":
        return None
    platform = re.sub(r"[-.]", "_", sysconfig.get_platform())
    system, _, processor = platform.partition("_")
    record = files.contents(os.path.join(owner.package.info or "", "WHEEL")).decode(
        errors="replace"
    )
    wheel_tags = _WHEEL_TAG.findall(record)
    fits = [each.endswith("-any") or (system in each and processor in each) for each in wheel_tags]
    if not owner.file.is_for_another_python and (any(fits) or not wheel_tags):
        return None

    # A wheel's tag and a file's tag have different forms, so this Python's is given in the same.
    if wheel_tags:
        python = "cp{}{}".format(*sys.version_info)
        tags = wheel_tags[0], f"{python}-{python}-{platform}"
    else:
        tags = _tag_in(os.path.basename(path)), _tag_in(EXTENSION_SUFFIXES[0])
    both_tags = "its tag is {}, and this Python's is {}".format(*tags)
    return f"{owner.package} is a wheel for another {_foreign_part(path)}: {both_tags}"


def _foreign_part(path: str) -> str:
    try:
        headers.read(path)
    except BadBinary as error:
        return _OTHER_TARGETS.get(error.cause.defect, "Python")
    return "Python"


def _tag_in(file_name: str) -> str:
    return file_name.partition(".")[2].rpartition(".")[0]


# Packages that have overwritten each other


def overwriting_behind(verdict: Verdict) -> Problem | None:
    """Find packages that have overwritten the failing file, or a file that it is bound to."""
    dependencies = [each.path for each in dependencies_of(verdict)]
    identities = set(map(files.identity, [verdict.blamed_file, *dependencies])) - {None}
    lacking = dependencies if isinstance(verdict.symptom, UndefinedSymbol) else []
    for problem in overwritten(owners.packages(), lacking):
        if not identities.isdisjoint(map(files.identity, problem.paths)):
            return problem
    return None


def overwritten(installed: Sequence[Package], lacking: Sequence[str] = ()) -> Iterator[Problem]:
    """Find the packages that have installed different files at the same path.

    Installers allow this, as with onnxruntime and onnxruntime-gpu, and the last one wins. The
    records alone show it: two packages list one path with different hashes or sizes.

    Packages that share any such path form a group, and groups that share a package are joined. So
    three builds of one project are one finding, even if no file is in all three. Only the group's
    first file is hashed, to find out whose copy is on disk. If a file of the group is among those
    that are `lacking` a symbol, the package whose copy is on disk is not the one to keep.
    """
    records_by_path: dict[str, dict[Package, RecordedFile]] = defaultdict(dict)
    for package in installed:
        for file in package.files:
            records_by_path[os.path.normcase(file.path)][package] = file
    groups: dict[frozenset[Package], list[str]] = {}
    for records in filter(_records_disagree, records_by_path.values()):
        overlapping = [each for each in groups if not each.isdisjoint(records)]
        paths = [path for each in overlapping for path in groups.pop(each)]
        groups[frozenset(records).union(*overlapping)] = [*paths, next(iter(records.values())).path]

    for group, paths in groups.items():
        packages = tuple(sorted(group, key=lambda package: package.key))
        records = records_by_path[os.path.normcase(paths[0])]
        on_disk = next((each for each in records if records[each].is_as_recorded()), None)
        names = tuple(package.name for package in packages)
        headline = f"{listed(packages)} overwrite each other's files"
        fact = f"Each has installed {first_and_count(paths)}"
        if on_disk:
            fact += f", and the copy on disk is {on_disk.name}'s"
        is_broken = not set(map(files.identity, paths)).isdisjoint(map(files.identity, lacking))
        choices = [each for each in packages if not (is_broken and each is on_disk)]
        kept = _package_to_keep(choices, on_disk, installed)
        advice = installers.keep_only(kept, [each for each in packages if each is not kept])
        yield Problem("overwritten", "error", tuple(paths), headline, (fact,), (advice,), names)


def _records_disagree(records: dict[Package, RecordedFile]) -> bool:
    hashes = {file.sha256 for file in records.values()} - {None}
    sizes = {file.size for file in records.values()} - {None}
    return len(hashes) > 1 or len(sizes) > 1


def _package_to_keep(
    packages: Sequence[Package], on_disk: Package | None, installed: Sequence[Package]
) -> Package:
    """Choose which of the packages that overwrite each other the user should keep.

    A variant such as onnxruntime-gpu comes first: the user chose it, whereas the plain package is
    usually pulled in as a requirement. Next comes a package that another package requires, and then
    the package whose file is on disk.
    """
    by_key = {package.key: package for package in installed}
    needs = [
        need for each in installed if each.files for need in requirements.needs_of(each, by_key)
    ]

    def priority(package: Package) -> tuple[bool, ...]:
        others = [each for each in packages if each is not package]
        is_variant = any(package.key.startswith(f"{other.key}-") for other in others)
        is_required = any(need.provider is package for need in needs)
        return is_variant, is_required, package is on_disk

    return max(packages, key=priority)


def first_and_count(paths: Sequence[str]) -> str:
    """Name the first of some files, and count the rest."""
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
