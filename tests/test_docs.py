"""The manual's examples run, and its tables are complete."""

import json
import os
import re

import pytest

from safeload import catalog
from safeload.catalog.vendors.nvidia import layouts
from support import ROOT, build, command, package, touch

pytestmark = pytest.mark.portable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def self_contained_examples_in(page):
    return [example for example in examples_in(page) if "mymagic" not in example]


@pytest.mark.parametrize(
    "page", list(filter(self_contained_examples_in, PAGES)), ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    examples = self_contained_examples_in(page)
    env = {"PYTHONPATH": os.pathsep.join(str(package(name)) for name in ("cuda13", "peer"))}
    for example in examples:
        (tmp_path / "example.py").write_text(example)
        runner = ["-m", "pytest", "--safeload-strict"] if "def test_" in example else []
        done = command(*runner, "example.py", cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr


def conda_libmagic(prefix, version):
    """Make a conda prefix whose libmagic reports that version."""
    source = f"int magic_version(void) {{ return {version.replace('.', '')}; }}"
    build(prefix / "lib/libmagic.so.1", source)
    record = {"name": "libmagic", "version": version, "files": ["lib/libmagic.so.1"]}
    touch(prefix / f"conda-meta/libmagic-{version}-0.json").write_text(json.dumps(record))


@pytest.mark.linux
def test_the_recipe_for_a_binding_tests_each_version(tmp_path):
    binding, tests, _ = examples_in(ROOT / "docs/bindings.md")
    (tmp_path / "mymagic.py").write_text(binding)
    (tmp_path / "test_mymagic.py").write_text(tests)
    for version in ("5.39", "5.46"):
        conda_libmagic(tmp_path / "envs" / version, version)
    done = command("-m", "pytest", "test_mymagic.py", cwd=tmp_path)
    assert "2 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.quick
def test_every_name_is_listed():
    pages = [(ROOT / "docs" / name).read_text("utf-8") for name in ("nvidia.md", "intel-amd.md")]
    listed = set(re.findall(r"[\w-]+", "".join(pages)))
    names = {entry.name for entry in catalog.entries()}.union(*layouts.FILES.values())
    assert names - listed == set()


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        text = (page.parent / (file or page.name)).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert anchor in ("", *anchors), (file, anchor)


@pytest.mark.quick
def test_the_architecture_names_only_files_and_folders_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.py")]
    existing = "".join(f"{file.as_posix()}\n" for file in files)
    named_files = set(re.findall(r"[\w/]+\.py\b", page))
    named_folders = set(re.findall(r"(?<![\w./])((?:\w+/)+)[` ]", page))
    assert len(named_files) > 10
    assert len(named_folders) > 10
    assert {name for name in named_files if f"/{name}\n" not in existing} == set()
    assert {name for name in named_folders if f"/{name}" not in existing} == set()
