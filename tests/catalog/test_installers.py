"""The advised commands suit the installer. Each kind of command is run as printed."""

import json
import os
import shlex
import shutil
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from safeload.catalog import conda, installers, wheels
from safeload.catalog.packages import Package
from support import as_json, command, native_wheel, need, package, touch, truncate, wheel

pytestmark = pytest.mark.linux
SITE = "lib/python{}.{}/site-packages".format(*sys.version_info)


# Commands that are run


def make_wheel(folder, name, version, module=None, source="", requires=()):
    """Build a wheel with one extension module, and return its path."""
    tree = folder / "trees" / f"{name}-{version}"
    core = native_wheel(tree, module or name, source)
    shutil.rmtree(next(tree.glob("*.dist-info")))
    info = wheel(tree, name, version, core.parent, requires=requires)
    (info / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n")
    path = folder / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file in filter(Path.is_file, tree.rglob("*")):
            archive.write(file, file.relative_to(tree))
    return path


class Environment:
    """An environment whose installers see only a folder of wheels."""

    def __init__(self, root):
        self.root, self.index = root, root / "index"
        self.prefix = root / "my project" / ".venv"
        self.index.mkdir()
        (root / "uv.toml").write_text(f'no-index = true\nfind-links = ["{self.index}"]\n')
        self.variables = {
            "PIP_NO_INDEX": 1,
            "PIP_FIND_LINKS": self.index,
            "UV_CONFIG_FILE": root / "uv.toml",
            "UV_CACHE_DIR": root / "cache",
            "UV_LINK_MODE": "hardlink",
            "UV_PYTHON": sys.executable,
            "PATH": f"{package('uv') / 'bin'}:{os.environ['PATH']}",
        }

    def run(self, line):
        done = command("-c", line, program=["sh"], cwd=self.root, env=self.variables)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"

    def install(self, tool, *requirements):
        python, project = (shlex.quote(str(each)) for each in (self.python, self.prefix.parent))
        words = shlex.join(map(str, requirements))
        if tool.startswith("uv project"):
            words += " --optional more" if tool.endswith("extra") else ""
            self.run(f"uv init --bare --name app {project} && uv add --project {project} {words}")
            return
        if not self.prefix.exists():
            venv.create(self.prefix, with_pip=tool == "pip")
        program = f"{python} -m pip install" if tool == "pip" else f"uv pip install -p {python}"
        if tool == "another pip":
            venv.create(self.root / "tools", with_pip=True)
            self.variables["PATH"] = f"{self.root}/tools/bin:{self.variables['PATH']}"
            program = f"pip --python {python} install"
        self.run(f"{program} --no-deps {words}")

    @property
    def python(self):
        return self.prefix / "bin/python"

    def follow_the_fix(self, kind):
        """Run the command that `check` advises, and see that the environment is then sound."""
        words = "check", "--strict", "--python", self.prefix
        (problem,) = as_json(*words, status=1)["problems"]
        assert problem["kind"] == kind
        line = problem["remedy"].partition("\nOr: ")[0].splitlines()[-1]
        self.run(line)
        assert as_json(*words)["problems"] == []
        return line


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.mark.parametrize(
    "tool", ["pip", "another pip", "uv", "uv project", "uv project with an extra"]
)
def test_a_damaged_file_is_restored(environment, tool):
    make_wheel(environment.index, "fast", "1.0")
    environment.install(tool, "fast")
    make_wheel(environment.index, "fast", "2.0")
    truncate(next(environment.prefix.rglob("_core*.so")))
    environment.follow_the_fix("damaged")
    assert (environment.prefix / SITE / "fast-1.0.dist-info").exists()


def test_uv_does_not_install_the_damaged_file_again(environment):
    make_wheel(environment.index, "fast", "1.0")
    environment.install("uv", "fast")
    core = next(environment.prefix.rglob("_core*.so"))
    sound = core.read_bytes()
    truncate(core)
    environment.follow_the_fix("damaged")
    shutil.rmtree(environment.prefix)
    environment.install("uv", "fast")
    assert core.read_bytes() == sound


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_a_wheel_from_a_file_is_not_replaced_by_a_namesake(environment, tool):
    make_wheel(environment.index, "fast", "1.0", source="int stranger;")
    environment.install(tool, make_wheel(environment.root / "my wheels", "fast", "1.0"))
    core = truncate(next(environment.prefix.rglob("_core*.so")))
    environment.follow_the_fix("damaged")
    assert b"stranger" not in core.read_bytes()


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_overwriting_and_then_a_violated_requirement_are_repaired(environment, tool):
    make_wheel(environment.index, "engine-gpu", "1.0", "engine", "int gpu;")
    for version in ("1.0", "2.0"):
        make_wheel(environment.index, "engine", version, source=f"double version = {version};")
    make_wheel(environment.index, "fast", "1.0", requires=["base<2"])
    for version in ("1.0", "2.0"):
        make_wheel(environment.index, "base", version)
    environment.install(tool, "engine-gpu"), environment.install(tool, "engine")
    environment.follow_the_fix("overwritten")
    environment.install(tool, "fast", "base")
    environment.follow_the_fix("requirement")


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_nothing_is_uninstalled_if_the_package_to_keep_cannot_be_had(environment, tool):
    kept = make_wheel(environment.index, "engine-gpu", "1.0", "engine", "int gpu;")
    make_wheel(environment.index, "engine", "1.0")
    environment.install(tool, "engine-gpu"), environment.install(tool, "engine")
    kept.unlink()
    (problem,) = as_json("check", "--python", environment.prefix, status=1)["problems"]
    environment.run(f"! ({problem['remedy'].splitlines()[-1]})")
    environment.run(f"{shlex.quote(str(environment.python))} -c 'import engine'")


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_the_commands_that_add_and_upgrade_a_package(environment, tool):
    make_wheel(environment.index, "fast", "1.0")
    environment.install(tool, "fast")
    make_wheel(environment.index, "fast", "2.0"), make_wheel(environment.index, "extra", "1.0")
    site = str(environment.prefix / SITE)
    (fast,) = [each for each in wheels.installed([site]) if each.name == "fast"]
    environment.run(str(installers.change_version(fast)))
    environment.run(installers._wheel_installer(site, tool).command("install", "extra"))
    assert {"fast 2.0", "extra 1.0"} <= set(map(str, wheels.installed([site])))


def test_a_damaged_file_in_a_target_is_restored(environment):
    make_wheel(environment.index, "fast", "1.0")
    target = environment.root / "my target"
    environment.run(f"uv pip install --target '{target}' fast")
    truncate(next(target.rglob("_core*.so")))
    (problem,) = as_json("check", "fast", status=1, env={"PYTHONPATH": target})["problems"]
    environment.run(problem["remedy"])
    assert as_json("check", "fast", env={"PYTHONPATH": target})["problems"] == []


# Where the fix is a sentence


@pytest.fixture
def prefix(tmp_path):
    touch(tmp_path / "project/env/bin/python")
    (tmp_path / "project/env" / SITE / "pip").mkdir(parents=True)
    return tmp_path / "project/env"


def installed(prefix, version="1.0", **records):
    """Record a wheel, with some more files in its .dist-info."""
    info = wheel(prefix / SITE, "fast", version, touch(prefix / SITE / "fast/libfast.so"))
    for name, value in records.items():
        text = value if isinstance(value, str) else json.dumps(value)
        (info / name.replace("direct_url", "direct_url.json")).write_text(text)
    return wheels.installed([str(prefix / SITE)])[0]


def reinstall(package):
    return str(installers.reinstall(package))


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///", "dir_info": {"editable": True}}, "/"),
        ({"url": "file:///no%20such.whl", "archive_info": {}}, "/no such.whl"),
        (
            {"url": "https://me:secret@host.example/a.whl?token=secret"},
            "https://host.example/a.whl",
        ),
        ({"url": "ssh://git@host.example/fast", "vcs_info": {}}, "ssh://git@host.example/fast"),
    ],
)
def test_a_package_from_no_index_comes_from_its_source_again(prefix, origin, source):
    fast = installed(prefix, direct_url=origin)
    assert reinstall(fast) == f"install fast 1.0 again from its own source, {source}"
    other_version = str(installers.change_version(fast, "<1"))
    assert other_version == f"install fast<1 from its own source, {source}"


def test_a_local_version_needs_its_own_index(prefix):
    fast = installed(prefix, "2.5+cpu")
    assert reinstall(fast) == "reinstall fast==2.5+cpu, from the index that it came from"


@pytest.mark.parametrize(
    "records", [{"INSTALLER": "rpm\n"}, {"INSTALLER": "debian"}, {"RECORD": ""}]
)
def test_a_package_of_the_systems_is_not_pips_to_replace(prefix, records):
    fast = installed(prefix, **records)
    assert "pip install" not in f"{reinstall(fast)} {installers.change_version(fast)}"


def test_an_externally_managed_python_gets_no_command(prefix):
    touch((prefix / SITE).with_name("EXTERNALLY-MANAGED"))
    assert reinstall(installed(prefix, INSTALLER="pip")).startswith("reinstall fast==1.0 in ")


def test_a_file_of_debians_has_its_package_named():
    need(os.path.exists("/var/lib/dpkg"), "Debian or Ubuntu")
    fix = installers.reinstall_system_file(str(next(Path("/lib").glob("*/libz.so.1"))))
    assert str(fix).startswith("reinstall the system's package zlib1g")


@pytest.mark.parametrize("name", ["uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock"])
def test_a_locked_version_is_changed_in_its_project(prefix, name):
    lock, fast = touch(prefix.parent / name), installed(prefix)
    fix = str(installers.change_version(fast, "<1"))
    assert fix == f"require fast<1 in the project that {lock} locks"
    assert reinstall(fast).endswith(" fast==1.0")


def test_a_folder_in_a_target_that_has_other_files_is_not_replaced(tmp_path):
    wheel(tmp_path, "fast", "1.0", touch(tmp_path / "bin/fast"))
    (fast,) = wheels.installed([str(tmp_path)])
    assert "--target" in reinstall(fast)
    touch(tmp_path / "bin/deploy.sh")
    assert "--target" not in reinstall(fast)


def test_a_sentence_is_never_chained_to_a_command(prefix):
    kept = installed(prefix, direct_url={"url": "file:///gone.whl"})
    wheel(prefix / SITE, "other", "1.0", touch(prefix / SITE / "other.py"))
    fix = str(installers.keep_only(kept, wheels.installed([str(prefix / SITE)])[1:]))
    assert (fix.startswith("uninstall other, and then"), "&&" in fix) == (True, False)


def test_uv_keeps_the_fetched_copy_while_it_uninstalls(prefix):
    kept = installed(prefix, INSTALLER="uv")
    info = wheel(prefix / SITE, "other", "1.0", touch(prefix / SITE / "other.py"))
    (info / "INSTALLER").write_text("uv")
    fix = str(installers.keep_only(kept, wheels.installed([str(prefix / SITE)])[1:]))
    before, _, after = fix.partition(" uninstall ")
    assert ("fast==1.0" in before, "fast==1.0" in after) == (True, True)
    assert "--no-cache" not in fix
    assert "cache clean" not in fix


def test_a_wheel_of_another_environment_is_taken_off_the_path(prefix):
    fix = str(installers.get_for_this_python(installed(prefix)))
    assert fix.startswith(f"take {prefix / SITE} off")


@pytest.mark.parametrize("name", ["--index-url=elsewhere", "a; rm b"])
def test_a_name_from_the_metadata_is_no_option_and_no_command(prefix, name):
    assert reinstall(installed(prefix, METADATA=f"Name: {name}\n")).endswith(" --no-deps fast==1.0")


def test_a_conda_package_has_its_build_and_channel_named_without_the_token(prefix):
    library = touch(prefix / "lib/libfast.so")
    record = {"name": "fast", "version": "1.0", "build": "h0", "files": ["lib/libfast.so"]}
    record |= {"channel": "https://host.example/t/secret/team/linux-64", "subdir": "linux-64"}
    touch(prefix / "conda-meta/fast-1.0-h0.json").write_text(json.dumps(record))
    fix = reinstall(conda.owner_in(str(prefix), str(library)).package)
    assert fix.startswith(f"reinstall fast=1.0=h0 from https://host.example/team in {prefix}, ")


def test_no_package_of_condas_is_to_be_uninstalled():
    first, second = (Package("conda", name, "1", "/env") for name in ("sqlite", "libsqlite"))
    assert str(installers.keep_only(first, [second])).startswith("update sqlite and libsqlite ")


def test_another_pythons_folder_gets_no_command(tmp_path):
    site = tmp_path / "lib/python3.9/site-packages"
    wheel(site, "fast", "1.0", touch(site / "fast/libfast.so"))
    assert "pip" not in reinstall(wheels.installed([str(site)])[0]).replace(str(tmp_path), "")
