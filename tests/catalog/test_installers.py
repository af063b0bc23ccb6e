"""The advised commands suit the installer. Those of pip, uv and micromamba are run as printed."""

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
        self.run(f"{program} --no-deps {words}")

    @property
    def python(self):
        return self.prefix / "bin/python"

    def follow_the_fix(self, kind):
        """Run the command that `check` advises, and see that the environment is then sound."""
        words = "check", "--strict", "--python", self.prefix
        (problem,) = as_json(*words, status=1)["problems"]
        assert problem["kind"] == kind
        line = problem["remedy"].removeprefix("keep only one of them: ").partition(", or ")[0]
        self.run(line)
        assert as_json(*words)["problems"] == []
        return line


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.mark.parametrize("tool", ["pip", "uv", "uv project", "uv project with an extra"])
def test_a_damaged_file_is_restored(environment, tool):
    make_wheel(environment.index, "fast", "1.0")
    environment.install(tool, "fast")
    make_wheel(environment.index, "fast", "2.0")
    truncate(next(environment.prefix.rglob("_core*.so")))
    assert ("uv sync" in environment.follow_the_fix("damaged")) == (tool == "uv project")
    assert (environment.prefix / SITE / "fast-1.0.dist-info").exists()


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


@pytest.mark.large
@pytest.mark.timeout(900)
def test_micromambas_command_replaces_the_file_in_its_cache_too(environment):
    need(shutil.which("micromamba"), "micromamba")
    environment.variables["MAMBA_ROOT_PREFIX"] = environment.root / "mamba"
    environment.prefix = environment.root / "env"
    environment.run(
        "micromamba create -qy -p ./env --override-channels -c conda-forge python=3.12 lz4-c"
    )
    library = (environment.prefix / "lib/liblz4.so.1").resolve()
    assert truncate(library).stat().st_nlink == 2
    assert "micromamba install" in environment.follow_the_fix("damaged")


# Commands that are only read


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


@pytest.mark.parametrize(
    ("origin", "ending"),
    [
        ({"url": "file:///", "dir_info": {"editable": True}}, " --editable /"),
        ({"url": "file:///no%20such", "dir_info": {}}, "source, which is no longer /no such"),
        (
            {"url": "https://me:secret@host.example/fast.whl?token=secret", "archive_info": {}},
            " 'fast @ https://host.example/fast.whl' (with the credentials that it needs)",
        ),
        (
            {
                "url": "ssh://git@host.example/fast",
                "vcs_info": {"vcs": "git", "commit_id": "0a1b"},
                "subdirectory": "python",
            },
            " 'fast @ git+ssh://git@host.example/fast@0a1b#subdirectory=python'",
        ),
    ],
)
def test_a_package_from_no_index_comes_from_its_source_again(prefix, origin, ending):
    fast = installed(prefix, direct_url=origin)
    assert installers.reinstall(fast).endswith(ending)
    other_version = installers.change_version(fast, "<1")
    assert ("pip" in other_version, "secret" in other_version) == (False, False)


def test_a_local_version_needs_its_own_index(prefix):
    fast = installed(prefix, "2.5+cpu")
    assert installers.reinstall(fast).endswith("==2.5+cpu (with the --index-url that it came from)")


@pytest.mark.parametrize(
    "records", [{"INSTALLER": "rpm\n"}, {"INSTALLER": "debian"}, {"RECORD": ""}]
)
def test_a_package_of_the_systems_is_not_pips_to_replace(prefix, records):
    fast = installed(prefix, **records)
    assert "pip install" not in installers.reinstall(fast) + installers.change_version(fast)


@pytest.mark.parametrize(("tool", "is_pips"), [("pip", True), ("", False)])
def test_an_externally_managed_python(prefix, tool, is_pips):
    touch((prefix / SITE).with_name("EXTERNALLY-MANAGED"))
    fix = installers.reinstall(installed(prefix, INSTALLER=tool))
    assert ("-m pip" in fix, "--break-system-packages" in fix) == (is_pips, is_pips)


def test_a_file_of_debians_is_restored_by_apt():
    need(os.path.exists("/var/lib/dpkg"), "Debian or Ubuntu")
    fix = installers.reinstall_system_file(str(next(Path("/lib").glob("*/libz.so.1"))))
    assert fix.startswith("apt-get install --reinstall zlib1g")


def test_an_environment_without_pip_is_named_to_another_pip(prefix):
    (prefix / SITE / "pip").rmdir()
    assert installers.reinstall(installed(prefix)).startswith(f"pip --python {prefix}/bin/python ")


@pytest.mark.parametrize("name", ["poetry.lock", "pdm.lock", "Pipfile.lock"])
def test_a_locked_version_is_changed_in_its_project(prefix, name):
    lock, fast = touch(prefix.parent / name), installed(prefix)
    assert (
        installers.change_version(fast, "<1") == f"require fast<1 in the project that {lock} locks"
    )
    assert installers.reinstall(fast).endswith(" fast==1.0")


def test_a_folder_in_a_target_that_has_other_files_is_not_replaced(tmp_path):
    wheel(tmp_path, "fast", "1.0", touch(tmp_path / "bin/fast"))
    (fast,) = wheels.installed([str(tmp_path)])
    assert "--target" in installers.reinstall(fast)
    touch(tmp_path / "bin/deploy.sh")
    assert "--target" not in installers.reinstall(fast)


def test_a_sentence_is_never_chained_to_a_command(prefix):
    kept = installed(prefix, direct_url={"url": "file:///gone.whl"})
    wheel(prefix / SITE, "other", "1.0", touch(prefix / SITE / "other.py"))
    fix = installers.keep_only(kept, wheels.installed([str(prefix / SITE)])[1:])
    assert ("--yes other, then install" in fix, "&&" in fix) == (True, False)


def test_a_wheel_of_another_environment_is_taken_off_the_path(prefix):
    assert installers.get_for_this_python(installed(prefix)).startswith(f"take {prefix / SITE} off")


@pytest.mark.parametrize("name", ["--index-url=elsewhere", "a; rm b"])
def test_a_name_from_the_metadata_is_no_option_and_no_command(prefix, name):
    fast = installed(prefix, METADATA=f"Name: {name}\n")
    assert installers.reinstall(fast).endswith(" --no-deps fast==1.0")


@pytest.mark.parametrize(
    ("file", "text", "reinstall", "upgrade"),
    [
        (
            "history",
            "# cmd: /opt/mambaforge/bin/conda install fast",
            "conda install --yes --prefix {0} --force-reinstall --no-deps --channel {1} fast=1.0=h0",
            "conda update --yes --prefix {0} --channel {1} fast",
        ),
        (
            "history",
            "# cmd: /opt/conda/bin/mamba create -p x",
            "mamba remove --yes --prefix {0} --force fast && mamba install ",
            "mamba update ",
        ),
        (
            "pixi",
            json.dumps({"manifest_path": "/app/pixi.toml", "environment_name": "gpu"}),
            "pixi reinstall --manifest-path /app/pixi.toml --environment=gpu --frozen fast",
            "pixi update --manifest-path /app/pixi.toml fast",
        ),
    ],
)
def test_a_conda_package_goes_by_the_tool_that_made_its_environment(
    prefix, file, text, reinstall, upgrade
):
    library, channel = touch(prefix / "lib/libfast.so"), "https://host.example/team"
    record = {"name": "fast", "version": "1.0", "build": "h0", "files": ["lib/libfast.so"]}
    record |= {"channel": "https://host.example/t/secret/team/linux-64", "subdir": "linux-64"}
    record["extracted_package_dir"] = str(prefix)  # not a cache, so it must not be removed
    touch(prefix / "conda-meta/fast-1.0-h0.json").write_text(json.dumps(record))
    (prefix / "conda-meta" / file).write_text(text)
    fast = conda.owner_in(str(prefix), str(library)).package
    assert installers.reinstall(fast).startswith(reinstall.format(prefix, channel))
    assert installers.change_version(fast).startswith(upgrade.format(prefix, channel))
