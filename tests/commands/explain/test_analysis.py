"""The analysis of a Python ends in time, does no needless work, and leaves `explain` as it was."""

import os
import signal
import sys
import time

import pytest

from safeload.commands.explain.analysis import Analysis, Question
from safeload.commands.explain.environments import analyse
from safeload.commands.explain.evidence import Crash, Python
from support import touch

pytestmark = pytest.mark.linux
CRASH = Crash(1, 0.0, signal.SIGSEGV, ending="died of SIGSEGV")


def test_another_python_that_never_answers_leaves_the_evidence(tmp_path):
    (stuck := touch(tmp_path / "python")).write_text("#!/bin/sh\nexec sleep 99")
    started = time.monotonic()
    answer, _ = analyse(Question(Python(1, str(stuck)), CRASH), Analysis(0.1))
    assert (answer.crashs_problem.kind, 0.1 < time.monotonic() - started < 30) == ("crash", True)


def test_the_programs_module_path_does_not_stay(tmp_path):
    before = list(sys.path)
    python = Python(1, sys.executable, str(tmp_path), dict(os.environ), ["modules"])
    analyse(Question(python), Analysis(5))
    assert sys.path == before


@pytest.mark.parametrize("is_wanted", [False, True])
def test_changes_are_listed_only_for_try_fixes(is_wanted):
    question = Question(Python(1), CRASH, has_failed=True, suggests_changes=is_wanted)
    assert bool(analyse(question, Analysis(5))[0].changes) == is_wanted
