"""Starts safeload in a Python that may lack it, and leaves no trace on that Python's `sys.path`.

`safeload run` has this module imported, to turn the guard on, and so does `safeload explain`.
`--python` runs it as a script.
The Python may be of any version, so what every Python imports from here has only old syntax.
"""

import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))
_SAFELOAD_FOLDER = os.path.dirname(os.path.dirname(FOLDER))
# A probe's child does not have this variable. `launch.guarded_environment` writes it.
_SETTINGS = os.environ.get("_SAFELOAD_RUN", "").split(os.pathsep, 3)
_IS_UNDER_RUN = len(_SETTINGS) == 4
_WRONG_USAGE, _CANNOT_RUN = 2, 126  # exit statuses
_has_started = _is_explaining = False


def before_site():
    # type: () -> None
    """Guard the .pth files too, if safeload is known to fit this Python."""
    start_explaining()
    if _IS_UNDER_RUN and _is_the_commands_python(_SETTINGS[3]):
        start_guard(may_use_own=False)


def start_explaining():
    # type: () -> None
    """Under `safeload explain`, have this Python ask to be traced. A failure changes nothing."""
    global _is_explaining
    if _is_explaining or "_SAFELOAD_EXPLAIN" not in os.environ or sys.version_info[:2] < (3, 10):
        return
    _is_explaining = True
    try:
        __import__("_safeload_explain").start()
    except Exception:  # explain has ended, or runs on another machine
        return
    finally:
        sys.modules.pop("_safeload_explain", None)


def _is_the_commands_python(commands_python):
    # type: (str) -> bool
    """Compare with `sys.executable`. `python` and `python3` in one folder are the same Python."""
    pythons = [commands_python, sys.executable or ""]
    return len({(os.path.dirname(each), os.path.realpath(each)) for each in pythons}) == 1


def start_guard(may_use_own=True):
    # type: (bool) -> None
    """Turn the guard on once. If that fails, say why, and under `--strict` end the process."""
    global _has_started
    if _has_started or not _IS_UNDER_RUN:
        return
    _has_started = True
    try:
        modules_before = set(sys.modules)
        if sys.version_info[:2] < (3, 10):  # noqa: UP036  # this file runs on older ones too
            raise ImportError("safeload needs CPython 3.10 or later")
        from importlib.util import find_spec

        own = find_spec("safeload") if may_use_own else None
        # A bare folder of that name has no origin.
        if own is None or own.origin is None or not _start_own_safeload(modules_before):
            _borrow_safeload(_SETTINGS[1:3])
            _start_imported_safeload(modules_before)
    except Exception as error:
        is_strict = _SETTINGS[0].startswith("1")
        _complain("cannot be guarded, so it is not run" if is_strict else "runs unguarded", error)
        if is_strict:
            os._exit(_CANNOT_RUN)


def _start_own_safeload(modules_before):
    # type: (set[str]) -> bool
    """Prefer the program's own safeload. One of another version may not read these settings."""
    try:
        _start_imported_safeload(modules_before)
    except Exception:
        for name in list(sys.modules):
            if name.partition(".")[0] == "safeload":
                del sys.modules[name]
        return False
    return True


def _start_imported_safeload(modules_before):
    # type: (set[str]) -> None
    from safeload.guarding import launch

    launch.start_guard(modules_before)


def _borrow_safeload(dependency_folders):
    # type: (list[str]) -> None
    """Import the safeload that holds this file. `modules.import_privately` finds the rest."""
    for folder in dependency_folders:
        name = "_safeload_" + os.path.basename(folder)
        sys.modules[name] = type(sys)(name)
        sys.modules[name].__path__ = [folder]
    _import_folder(_SAFELOAD_FOLDER)


def _import_folder(folder):
    # type: (str) -> None
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    parent, name = os.path.split(folder)
    spec = PathFinder.find_spec(name, [parent])
    if spec is None or spec.loader is None:
        raise ImportError("cannot read " + folder)
    sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def _complain(outcome, error):
    # type: (str, Exception) -> None
    if sys.stderr:
        reason = type(error).__name__ + ": " + str(error)
        sys.stderr.write("safeload: " + sys.executable + " " + outcome + " (" + reason + ")\n")
        sys.stderr.flush()


def _run_command():
    # type: () -> int
    """Run safeload's command line. The folders of msgpack, packaging and psutil come first."""
    here = os.path.realpath(FOLDER)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    try:
        _borrow_safeload(sys.argv[1:3])
        _import_folder(sys.argv[3])  # psutil works only under its own name
    except ImportError as error:
        _complain("cannot borrow safeload, so install safeload there", error)
        return _WRONG_USAGE
    from safeload.commands.cli import main

    return main(sys.argv[4:], is_lent=True)


if __name__ == "__main__":
    sys.exit(_run_command())
