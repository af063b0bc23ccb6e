"""The manual's examples run, and its tables are complete."""

import os
import re

import pytest

from safeload import catalog
from safeload.catalog.vendors.nvidia import layouts
from support import ROOT, command, package

pytestmark = pytest.mark.portable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    examples = examples_in(page)
    env = {"PYTHONPATH": os.pathsep.join(str(package(name)) for name in ("cuda13", "peer"))}
    for example in examples:
        (tmp_path / "example.py").write_text(example)
        runner = ["-m", "pytest", "--safeload-strict"] if "def test_" in example else []
        done = command(*runner, "example.py", cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr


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
def test_the_architecture_names_only_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.py")]
    existing = "".join(f"{file.as_posix()}\n" for file in files)
    named = set(re.findall(r"(?<![\\\w])[\w/]+\.py\b", page))
    assert len(named) > 30
    assert {name for name in named if f"/{name.lstrip('/')}\n" not in existing} == set()
