"""Has each Python analysed in its own environment, which may have to borrow safeload for that."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress

from ...guarding.launch import STARTUP_FOLDER, lending_command
from .analysis import Analysis, Answer, Question

_SEARCH_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES")
_TIMEOUTS_FOR_AN_ANSWER = 5  # an analysis makes several diagnoses, each with a timeout of its own


def analyse(question: Question, analysis: Analysis) -> tuple[Answer, Analysis]:
    """Return the answer, and the analysis as it then is. It remembers what it has explained."""
    python = question.python
    own_key = _environment_key(sys.executable, dict(os.environ))
    is_own = _environment_key(python.executable, python.variables) == own_key
    if python.may_be_run and (is_own or not python.executable):
        return _analyse_here(question, analysis)
    if python.may_be_run:
        with suppress(OSError, subprocess.SubprocessError):
            return _analyse_there(question, analysis)
    return analysis.without_children(question), analysis


def _environment_key(executable: str, variables: dict[str, str]) -> object:
    """`python` and `python3` in one folder are the same Python."""
    own = _without_startup_folder(variables)
    return (
        os.path.dirname(executable),
        os.path.realpath(executable),
        *map(own.get, _SEARCH_VARIABLES),
    )


def _without_startup_folder(variables: dict[str, str]) -> dict[str, str]:
    entries = variables.get("PYTHONPATH", "").split(os.pathsep)
    return variables | {
        "PYTHONPATH": os.pathsep.join(each for each in entries if each != STARTUP_FOLDER)
    }


def _analyse_here(question: Question, analysis: Analysis) -> tuple[Answer, Analysis]:
    python, own_path = question.python, sys.path
    # Last, so that the program's own modules cannot stand in for those that safeload imports.
    folders = [os.path.normpath(os.path.join(python.folder, each)) for each in python.module_path]
    sys.path = list(dict.fromkeys([*own_path, *folders]))
    try:
        return analysis.answer(question), analysis
    finally:
        sys.path = own_path


def _analyse_there(question: Question, analysis: Analysis) -> tuple[Answer, Analysis]:
    python = question.python
    variables = {key: value for key, value in os.environ.items() if key not in _SEARCH_VARIABLES}
    variables |= _without_startup_folder(python.variables)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "evidence")
        with open(path, "wb") as file:
            pickle.dump((question, analysis), file)
        subprocess.run(
            lending_command(python.executable, ["explain", "--evidence", path]),
            env=variables,
            cwd=python.folder if os.path.isdir(python.folder) else None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # the wait for a pipe's end would outlast the timeout
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUTS_FOR_AN_ANSWER * analysis.timeout,
            check=True,
        )
        with open(path, "rb") as file:
            result: tuple[Answer, Analysis] = pickle.load(file)
            return result


def analyse_file(path: str) -> None:
    """In a Python that has borrowed safeload, replace a file's question with the answer."""
    with open(path, "rb") as file:
        result = _analyse_here(*pickle.load(file))
    with open(path, "wb") as file:
        pickle.dump(result, file)
