"""The manual's examples run, and its tables are complete."""

import re

import pytest

from safeload.vendors.nvidia import extras, libraries
from support import ROOT, command, package


@pytest.mark.parametrize("page", ["README.md", "docs/services.md", "docs/testing.md"])
def test_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.py").write_text(example)
        runner = ["-m", "pytest", "--safeload-strict"] if "def test_" in example else []
        done = command(*runner, "example.py", cwd=tmp_path, env={"PYTHONPATH": package("cuda13")})
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_name_is_listed():
    listed = set(re.findall(r"[\w-]+", (ROOT / "docs/nvidia.md").read_text("utf-8")))
    names = {entry.name for entry in libraries.LIBRARIES}.union(*extras.FILES.values())
    assert names - listed == set()
