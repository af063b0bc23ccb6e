"""The subcommands that run another program, and end with its status: `run` and `explain`."""

from __future__ import annotations

import ctypes
import io
import json
import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from ...base import paths
from ...base.text import printable, printable_lines, shell_command
from ...engine import request
from ...guarding.launch import guarded_environment
from ...system import process
from .terminal import Terminal

_CANNOT_RUN, _NOT_FOUND = 126, 127  # the statuses that a shell gives


def run(options: Namespace, terminal: Terminal) -> NoReturn:
    """Replace this process with a command, in which every Python process is guarded."""
    request.require_supported()
    command = _command_of(options, "run")
    environment = guarded_environment(command, options.strict, options.timeout)
    try:
        process.exec_program(command, environment)
    except OSError as error:
        _cannot_run(command, "run", error)


def explain(options: Namespace, terminal: Terminal) -> NoReturn:
    """Run a command, say what native code did to it, and exit with its status."""
    request.require_supported()
    from .. import explain as explaining  # `run` does not need it

    if options.evidence:
        explaining.analyse_file(options.evidence)
        sys.exit(0)
    command = _command_of(options, "explain")
    timeout = None if options.timeout is None else request.parse_timeout(options.timeout)
    with ExitStack() as stack:
        try:  # now, and not after a long run
            report = options.report and stack.enter_context(open(paths.tidy(options.report), "w"))
        except OSError as error:
            raise ValueError(
                f"cannot write the report {options.report}: {error.strerror}"
            ) from None
        try:
            explained = explaining.explain(command, timeout, is_thorough=bool(report))
        except explaining.CannotStart as error:
            _cannot_run(command, "explain", error.args[0])
        if report:
            print(json.dumps(explained.to_dict(), indent=2), file=report)
    with suppress(OSError):  # the command's status matters more than a closed stream
        print(printable_lines(explained.lines()), file=sys.stderr or io.StringIO(), flush=True)
    sys.exit(ctypes.c_int32(explained.status).value)


def _command_of(options: Namespace, verb: str) -> list[str]:
    command: list[str] = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise ValueError(f"{verb} needs a command, as in: safeload {verb} python app.py")
    return command


def _cannot_run(command: Sequence[str], verb: str, error: OSError) -> NoReturn:
    is_absent = isinstance(error, FileNotFoundError)
    reason = error.strerror
    if is_absent:
        is_there = shutil.which(command[0])
        reason = "its interpreter is missing" if is_there else "there is no such command"
    print(printable(f"safeload: cannot run {command[0]}: {reason}"), file=sys.stderr)
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        advice = shell_command("safeload", verb, "python", command[0])
        if command[1:]:  # not repeated, since an argument may be a secret
            advice += ", followed by the same arguments"
        print(printable(f"  Fix: {advice}"), file=sys.stderr)
    sys.exit(_NOT_FOUND if is_absent else _CANNOT_RUN)
