"""The manual's recipes for a Dockerfile, uv and conda run as they are printed."""

import os
import re
import venv

import pytest

from support import ROOT, command, package

pytestmark = [pytest.mark.linux, pytest.mark.large, pytest.mark.timeout(900)]

PAGE = (ROOT / "docs/check.md").read_text("utf-8")
SECTION = PAGE.partition("## Recipes")[2].partition("\n## ")[0]
DOCKERFILE, UV, CONDA = re.findall(r"```\w+\n(.*?)```", SECTION, re.DOTALL)
PROJECT = {
    "requirements.txt": "markupsafe",
    "pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndependencies = ["markupsafe"]',
    "environment.yml": "channels: [conda-forge, nodefaults]\ndependencies: [python=3.12, markupsafe]",
}


@pytest.mark.parametrize(
    ("recipe", "folder"),
    [(DOCKERFILE.removeprefix("RUN "), "image"), (UV, ".venv"), (CONDA, "env")],
    ids=["Dockerfile", "uv", "conda"],
)
def test_a_recipe_checks_the_projects_environment(tmp_path, recipe, folder):
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(text)
    venv.create(tmp_path / "image", with_pip=True)
    folders = [tmp_path / "image/bin", package("uv") / "bin", os.environ["PATH"]]
    env = {"SAFELOAD": ROOT, "PATH": os.pathsep.join(map(str, folders))}
    done = command("-ec", recipe, program=["sh"], cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    last_line = done.stdout.splitlines()[-1]
    assert re.fullmatch(rf"Passed: .* Checked [1-9].*/{folder} \(Python .*", last_line)
