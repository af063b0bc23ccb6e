"""The subcommands that run another program, and end with its status: `run` and `explain`."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from ...base.problems import Command, fix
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
    from ..explain.report import ReportFile

    if options.evidence:
        from ..explain.environments import analyse_file

        analyse_file(options.evidence)
        sys.exit(0)
    if options.pid is not None or options.children:
        _say_where(options, terminal)
    command = _command_of(options, "explain")
    timeout = None if options.timeout is None else request.parse_timeout(options.timeout)
    diagnosis_timeout = request.parse_timeout(None)
    report = ReportFile(options.report) if options.report else None
    try:
        watch = explaining.start(command, timeout)
    except OSError as error:
        _cannot_run(command, "explain", error)
    from ..explain.narrator import Narrator  # while the program runs, since this import is slow

    status = Narrator(watch, report, diagnosis_timeout, options.try_fixes).run(command, timeout)
    if status == 128 + signal.SIGINT and sys.platform != "win32":
        # A shell ends its loop only for a command that has died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(ctypes.c_int32(status).value)


def _say_where(options: Namespace, terminal: Terminal) -> NoReturn:
    """Say where a running process is, and with --children where its descendants are."""
    if options.pid is None or options.pid <= 0:
        raise ValueError("--pid needs the id of a process, as in: safeload explain --pid 812")
    if options.command or options.report or options.timeout or options.try_fixes:
        raise ValueError("--pid takes no command, and no other option than --children")
    from ..explain.running import describe_process
    from .processes import for_each_process

    for lines in for_each_process(describe_process, options).values():
        terminal.lines(printable_lines(lines))
    sys.exit(0)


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
        from ...advice.rendering import Renderer

        advice = fix(Command(shell_command("safeload", verb, "python", command[0])))
        if command[1:]:  # not repeated, since an argument may be a secret
            advice = fix("run this, followed by the same arguments", advice)
        print(*Renderer().details((), [advice]), sep="\n", file=sys.stderr)
    sys.exit(_NOT_FOUND if is_absent else _CANNOT_RUN)
