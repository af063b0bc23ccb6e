"""The `safeload` command. Exit status: 0 fine, 1 a problem was found, 2 wrong usage."""

from __future__ import annotations

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from typing import Any

from ...base import __version__, shadows
from ...base.errors import SafeloadError
from ...catalog.vendors.nvidia.layouts import FILES
from .terminal import Terminal

_INTERRUPTED = 130
_OF_THE_COMMAND = "the command's own; 2 wrong usage, 126 cannot run it, 127 no such command"
_EXAMPLES_AND_STATUSES = {
    "run": ("python app.py", _OF_THE_COMMAND),
    "explain": ("--try-fixes python app.py", f"{_OF_THE_COMMAND}\n  124 after --timeout"),
    "check": (
        "--import myapp --gpu A100 --driver 535",
        "0 passed, 1 an error (with --strict, a warning), 2 wrong usage",
    ),
    "doctor": ("--import torch", "0 no error, 1 an error, 2 wrong usage"),
    "probe": ("cudnn ./libacme.so", "0 all would load, 1 some would not, 2 wrong usage"),
    "find": ("cublas --cuda 12", "0 found, 1 not found, 2 wrong usage"),
    "loaded": ("cudnn --pid 812", "0 listed, 1 no such library or process, 2 wrong usage"),
    "conflicts": ("--pid 812", "0 no error, 1 an error or no such process, 2 wrong usage"),
}


def main(
    arguments: Sequence[str] | None = None, is_script: bool = True, is_lent: bool = False
) -> int:
    """Run the command, and return its exit status.

    `is_script` is False for `python -m safeload`, which always means that Python.
    `is_lent` is True in the Python that `--python` has chosen.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser().parse_args(arguments)
    terminal = Terminal(options.json)
    try:
        try:
            if "python" in options and not is_lent:
                _function("other_python.switch_if_asked")(options, arguments, is_script)
            is_fine = _function(options.run)(options, terminal)
        except (SafeloadError, ValueError) as error:
            terminal.fail(error)
            return 2 if isinstance(error, ValueError) else 1
        finally:
            terminal.progress("")
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        # Windows reports a closed pipe as EINVAL.
        if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
            print(f"safeload: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush fails again
        return 1
    return 0 if is_fine else 1


def _function(name: str) -> Any:
    """Import a function of this package. `run` must not wait for the imports of `check`."""
    module, _, function = name.partition(".")
    return getattr(shadows.import_module(f"{__name__}.{module}"), function)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="safeload",
        description="Check native libraries without risking a process.",
        epilog="Each command has a --help of its own, with an example and its exit statuses.",
    )
    parser.add_argument("--version", action="version", version=f"safeload {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        example, statuses = _EXAMPLES_AND_STATUSES[name]
        sub = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  safeload {name} {example}\n\nexit status:\n  {statuses}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(run=f"{module}.{name}", json=False)
        if module != "programs":
            sub.add_argument("--json", action="store_true", help="print JSON, and nothing else")
        return sub

    sub = command("run", "programs", "run an unchanged program, and guard its native loads")
    sub.add_argument("--strict", action="store_true", default=None, help="open only what passed")
    sub.add_argument("--timeout", type=float, metavar="SECONDS", help="for each load")
    sub.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND [ARG...]")

    sub = command(
        "explain", "programs", "run a program, and say why it crashed, hung or lost a library"
    )
    sub.add_argument(
        "--try-fixes", action="store_true", help="after a failure, run it again with changes"
    )
    sub.add_argument("--report", metavar="FILE", help="also save everything as JSON")
    sub.add_argument("--timeout", type=float, metavar="SECONDS", help="then say where it hangs")
    sub.add_argument("--pid", type=int, metavar="N", help="say where this running process is")
    sub.add_argument("--children", action="store_true", help="and where its workers are")
    sub.add_argument("--evidence", help=argparse.SUPPRESS)  # for a Python that borrows safeload
    sub.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND [ARG...]")

    def repeatable(sub: argparse.ArgumentParser, flag: str, **details: Any) -> None:
        sub.add_argument(flag, action="append", default=[], **details)

    check = command("check", "subcommands", "check every installed package's native code")
    check.add_argument("packages", nargs="*", metavar="PACKAGE", help="check only these")
    check.add_argument("--strict", action="store_true", default=None, help="fail on a warning")
    check.add_argument("--timeout", type=float, metavar="SECONDS", help="for each import or load")
    check.add_argument("--against", metavar="FILE", help="fail only on what this report lacks")

    doctor = command(
        "doctor", "subcommands", "probe every NVIDIA library here, and report problems"
    )
    for sub in (check, doctor):
        repeatable(sub, "--import", dest="modules", metavar="MODULE", help="import it in a child")
        sub.add_argument("--python", metavar="PATH", help="another Python, or its environment")
        repeatable(
            sub, "--gpu", dest="gpus", metavar="GPU", help="judge for this GPU, as A100 or 8.6"
        )
        sub.add_argument("--driver", metavar="VERSION", help="judge for this driver, as 535")

    probe = command("probe", "subcommands", "say whether libraries would load, and why not")
    probe.add_argument("targets", nargs="+", metavar="TARGET", help="a name, a file or a folder")
    probe.add_argument("--timeout", type=float, metavar="SECONDS", help="for each candidate")
    probe.add_argument("--strict", action="store_true", default=None, help="fail on a hazard")
    probe.add_argument("--recursive", action="store_true", help="look into subfolders too")

    find = command("find", "subcommands", "print the path that would be tried first")
    find.add_argument("target", metavar="TARGET", help="a name or a soname")
    find.add_argument("--kind", choices=["library", *FILES], default="library")
    find.add_argument("--all", action="store_true", help="print every candidate, best first")

    for sub in (probe, find):
        repeatable(sub, "--search", metavar="FOLDER", help="look for libraries here first")
        sub.add_argument("--cuda", type=int, metavar="MAJOR", help="take only this CUDA major")

    loaded = command("loaded", "processes", "list the libraries in a running process")
    loaded.add_argument(
        "name", nargs="?", metavar="NAME", help="part of a library's or package's name"
    )
    conflicts = command("conflicts", "processes", "report the conflicts in a running process")
    for sub in (loaded, conflicts):
        sub.add_argument("--pid", type=int, metavar="N", help="the process (default: this one)")
        sub.add_argument("--children", action="store_true", help="and its workers")
    return parser
