"""The manual's examples run, and its tables are complete."""

import re

import pytest

from safeload import catalog
from safeload.vendors.nvidia import extras
from support import ROOT, command, package


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *[
            f"docs/{page}.md"
            for page in ("architecture", "check", "guard", "hazards", "services", "testing")
        ],
    ],
)
def test_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.py").write_text(example)
        runner = ["-m", "pytest", "--safeload-strict"] if "def test_" in example else []
        done = command(*runner, "example.py", cwd=tmp_path, env={"PYTHONPATH": package("cuda13")})
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_name_is_listed():
    pages = [(ROOT / "docs" / name).read_text("utf-8") for name in ("nvidia.md", "intel-amd.md")]
    listed = set(re.findall(r"[\w-]+", "".join(pages)))
    names = {entry.name for entry in catalog.entries()}.union(*extras.FILES.values())
    assert names - listed == set()
