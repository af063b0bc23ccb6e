import json
import os
import subprocess
import sys
import textwrap

import pytest

from support import build, cli, file_name, native_wheel


class Explainer:
    """Runs programs under `safeload explain`, with a folder of packages and one for its own files."""

    def __init__(self, root):
        self.root, self.site, self.temporary = root, root / "site", root / "temporary"
        self.site.mkdir(), self.temporary.mkdir()
        self.variables = {"PYTHONPATH": self.site, "TMPDIR": self.temporary}

    def engine(self, source, *flags):
        """A wheel whose extension brings in a stripped library, which this returns."""
        library = build(
            self.site / "engine" / file_name("engine"), source, flags=["-s", "-O1", *flags]
        )
        native_wheel(self.site, "engine", "", library, version="2.5")
        return library

    def app(self, code):
        """Write the program, in which `library()` gives the engine's library."""
        path = str(self.site / "engine" / file_name("engine"))
        start = (
            f"import ctypes, os, sys\ndef library(): import engine; return ctypes.CDLL({path!r})\n"
        )
        (self.root / "app.py").write_text(start + textwrap.dedent(code))
        return self.root / "app.py"

    def run(self, code, *flags, python=(sys.executable,), **variables):
        words = "explain", "--report", "report.json", *flags, *python, self.app(code)
        done = cli(*words, cwd=self.root, env=self.variables | variables)
        assert (self.root / "report.json").read_text(), done.stderr
        self.status, self.output, self.text = done.returncode, done.stdout, done.stderr
        self.report = json.loads((self.root / "report.json").read_text())
        return self

    def start(self, code, *flags, launcher=()):
        """Start the program, with pipes for its input and output, and `explain`'s text in a file."""
        words = "-m", "safeload", "explain", "--report", "report.json", *flags, sys.executable
        variables = (
            os.environ
            | {"COLUMNS": ""}
            | {name: str(value) for name, value in self.variables.items()}
        )
        (self.root / "report.json").touch()
        with (self.root / "log").open("w") as log:
            return subprocess.Popen(
                [*launcher, sys.executable, *words, self.app(code)],
                env=variables,
                cwd=self.root,
                text=True,
                start_new_session=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def reread(self):
        """Take in what a program that was started has produced so far."""
        self.text = (self.root / "log").read_text()
        self.report = json.loads((self.root / "report.json").read_text() or '{"crashes": []}')
        return self

    @property
    def crash(self):
        assert len(self.report["crashes"]) == 1, self.text
        return self.report["crashes"][0]

    @property
    def fix(self):
        return self.text.partition("Fix: ")[2].partition("\nsafeload: ")[0]


@pytest.fixture
def explain(tmp_path):
    return Explainer(tmp_path)
