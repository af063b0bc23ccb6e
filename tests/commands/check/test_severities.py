"""`check` decides by experiment how much a failure matters, and finds packages that clash."""

import pytest

import safeload
from support import (
    PART,
    USES_PART,
    build,
    extension,
    file_name,
    kinds,
    native_package,
    native_wheel,
    on_exit,
    on_load,
    runpath,
    wheel,
)

linux = pytest.mark.linux


def problems(*names, **options):
    report = safeload.check_environment(names, **options)
    return [each for each in report.problems if each.kind != "driver"]


def install(site, name, **modules):
    """Record a package of some Python modules, and of whatever its folder holds."""
    (site / name).mkdir(exist_ok=True)
    for module, code in {"__init__": "", **modules}.items():
        (site / name / f"{module}.py").write_text(code)
    wheel(site, name, "1.0", site / name)


@pytest.fixture
def away(tmp_path):
    """A library that nothing can find."""
    return build(tmp_path / "away" / file_name("part"), PART)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from . import _imaging", ("import-failed", "error")),
        ("__import__('picture._imaging')", ("import-failed", "error")),
        ("def later(): from ._imaging import f", ("load-failed", "note")),
        ("try: from . import _imaging\nexcept ImportError: pass", ("load-failed", "note")),
        ("import nosuchmodule\nfrom . import _imaging", ("load-failed", "warning")),
        ("raise SystemExit  # a script that speaks of _imaging", ("load-failed", "warning")),
    ],
)
def test_a_refused_extension_is_judged_by_the_modules_that_mention_it(site, away, code, expected):
    extension(site / "picture", "_imaging", USES_PART, away)
    install(site, "picture", Image=code, __main__="from . import _imaging")
    (problem,) = problems("picture")
    assert (problem.kind, problem.severity) == expected
    assert ("picture.Image" in problem.message) == (problem.severity == "error")


def attempt(statement, caught="ImportError", handler="pass"):
    return f"def later():\n  try: {statement}\n  except {caught}: {handler}\n"


@pytest.mark.portable
@pytest.mark.parametrize(
    ("user", "severity"),
    [
        (attempt("from . import gpu"), "note"),
        (attempt("from .gpu import f", "(OSError, ImportError)"), "note"),
        (attempt("import arrays.gpu as gpu", "Exception"), "note"),
        (
            "import contextlib\nwith contextlib.suppress(ImportError): from arrays import gpu",
            "note",
        ),
        ("", "error"),
        (attempt("import gpu"), "error"),
        (attempt("from . import gpu", "ModuleNotFoundError"), "error"),
        (attempt("from . import gpu", handler="raise RuntimeError"), "error"),
        (attempt("from . import gpu") + "from . import gpu", "error"),
        (attempt("from . import _gpu"), "error"),  # `gpu` requires that extension
    ],
)
def test_a_module_that_the_package_only_attempts_may_lack_a_library(site, away, user, severity):
    extension(site / "arrays", "_core"), extension(site / "arrays", "_gpu", USES_PART, away)
    install(site, "arrays", __init__="from . import _core", gpu="from . import _gpu", user=user)
    (problem,) = problems("arrays")
    assert (problem.severity, away.name in problem.message) == (severity, True)


@pytest.mark.portable
def test_an_extension_that_the_package_only_attempts_may_lack_a_library(site, away):
    extension(site / "arrays", "_core"), extension(site / "arrays", "_gpu", USES_PART, away)
    modules = {"old_name": "__import__('arrays._gpu')", "user": attempt("from . import _gpu")}
    install(site, "arrays", __init__="from . import _core", **modules)
    assert kinds(problems("arrays")) == [("load-failed", "note")]


@pytest.mark.portable
def test_an_optional_subpackage_may_lack_a_library(site, away):
    extension(site / "arrays", "_core"), extension(site / "arrays/gpu", "_gpu", USES_PART, away)
    (site / "arrays/gpu/__init__.py").write_text("from . import kernels")
    (site / "arrays/gpu/kernels.py").write_text("from ..gpu import _gpu")
    install(site, "arrays", __init__="from . import _core", user=attempt("from .gpu import f"))
    assert kinds(problems("arrays")) == [("load-failed", "note")]


@pytest.mark.portable
def test_a_package_with_no_working_native_code_has_no_optional_module(site, away):
    extension(site / "vision", "_ops", USES_PART, away)
    install(site, "vision", ops="from . import _ops", user=attempt("from . import ops"))
    assert kinds(problems("vision")) == [("import-failed", "error")]


@linux
def test_an_optional_module_may_not_lack_a_symbol(site):
    extension(site / "arrays", "_core"), extension(site / "arrays", "_gpu", USES_PART)
    modules = {"gpu": "from . import _gpu", "user": attempt("from . import gpu")}
    install(site, "arrays", __init__="from . import _core", **modules)
    assert kinds(problems("arrays")) == [("import-failed", "error")]


@pytest.mark.portable
def test_files_that_an_import_tries_in_turn_are_one_problem(site, tmp_path):
    names = [file_name(f"media{major}") for major in (8, 7)]
    paths = [
        str(build(site / "player" / f"for-{name}", USES_PART, build(tmp_path / name, PART)))
        for name in names
    ]
    code = "import ctypes\nfor path in {!r}:\n try: ctypes.CDLL(path)\n except OSError: pass"
    install(site, "player", __init__=code.format(paths))
    (problem,) = problems("player")
    assert problem.severity == "error"
    assert all(name in problem.paths for name in names)


@pytest.mark.portable
def test_an_extension_that_the_package_does_without_is_a_note(site, away):
    extension(site / "fast", "_speedups", USES_PART, away)
    install(site, "fast", __init__="try: from . import _speedups\nexcept ImportError: pass")
    assert kinds(problems("fast")) == [("load-failed", "note")]


@pytest.mark.portable
def test_a_module_of_the_same_name_that_stands_in_leaves_a_note(site, away):
    extension(site / "fast/gpu", "_core", USES_PART, away), extension(site / "fast/cpu", "_core")
    code = "try: from .gpu import _core\nexcept ImportError: from .cpu import _core"
    install(site, "fast", __init__=code)
    (problem,) = problems("fast")
    assert (problem.severity, problem.paths[1]) == ("note", away.name)


def test_only_the_same_call_makes_another_file_an_alternative(site, away):
    files = [build(site / "player" / file_name("new"), USES_PART, away)]
    files.append(build(site / "player" / file_name("old")))
    code = f"""
import contextlib, ctypes
paths = {list(map(str, files))!r}
def load(path):
    with contextlib.suppress(OSError): ctypes.CDLL(path)
"""
    install(site, "player", __init__=code + "for path in paths: load(path)")
    assert kinds(problems("player")) == [("load-failed", "note")]
    install(site, "player", __init__=code + "load(paths[0])\nload(paths[-1])")
    assert kinds(problems("player")) == [("load-failed", "error")]


@pytest.mark.parametrize(
    ("ending", "severity"),
    [
        ("raise ImportError('no back end')", "error"),
        ("raise RuntimeError('the library is missing')", "error"),
        ("import sqlite3; raise ImportError('no back end')", "error"),
        ("raise ValueError('Unable to find libsniff')", "error"),
        ("raise ModuleNotFoundError('install the back end')", "error"),
        ("raise SystemExit('cannot start')", "error"),
        ("raise KeyError('API_KEY')", "note"),
        ("import nosuchlibrary", "note"),
    ],
)
def test_a_package_that_only_looks_for_a_library_is_checked(site, ending, severity):
    code = f"import ctypes.util\nif not ctypes.util.find_library('sniff'): {ending}"
    install(site, "sniffer", __init__=code)
    assert kinds(problems("sniffer")) == [("import-failed", severity)]


@pytest.mark.portable
def test_a_named_package_with_nothing_native_is_not_counted_as_checked(site):
    install(site, "scanner", decode="import ctypes; ctypes.CDLL('libbarcodes.so.1')")
    report = safeload.check_environment("scanner")
    assert (report.ok, report.packages) == (True, ())
    assert kinds(report.problems) == [("not-native", "note")]

    (site / "app.py").write_text("import scanner.decode")
    error, _ = problems("scanner", imports="app")
    assert (error.severity, error.paths[1]) == ("error", "libbarcodes.so.1")
    with pytest.raises(ValueError, match="no module named 'ap'"):
        safeload.check_environment("scanner", imports="ap")
    with pytest.raises(ValueError, match=r"no module named 'scanner\.decdoe'"):
        safeload.check_environment("scanner", imports="scanner.decdoe")


def test_a_library_that_lacks_a_function_is_an_error(site, away):
    code = f"import ctypes; ctypes.cdll[{str(away)!r}].newer_function"
    install(site, "wrapper", __init__=code)
    (problem,) = problems("wrapper")
    assert (problem.severity, f"which {away} lacks" in problem.message) == ("error", True)


@pytest.mark.portable
def test_a_lost_file_hides_no_other_failure(site):
    fixture = build(site / "fast/tests" / file_name("fixture"))
    native_wheel(site, "fast", on_load("abort();"))
    fixture.unlink()
    assert kinds(problems("fast")) == [("import-failed", "error"), ("missing-file", "error")]


@linux
@pytest.mark.parametrize("when", [on_load, on_exit])
def test_two_packages_clash_in_extensions_that_no_import_opens(site, tmp_path, when):
    shared = build(tmp_path / file_name("once"), "int n; void once(void) { if (n++) abort(); }")
    for name in ("compiler", "planner"):
        (site / name).mkdir()
        (site / name / shared.name).symlink_to(shared)
        extension(site / name, "_core", "void once(void);" + when("once();"), shared)
        install(site, name)
    native_wheel(site, "other")
    (problem,) = problems("compiler", "other", "planner")
    assert (problem.severity, sorted(problem.packages)) == ("warning", ["compiler", "planner"])


@linux
@pytest.mark.parametrize("bases", ["11", "12"])
def test_a_package_that_gets_anothers_different_copy_is_a_warning(site, bases):
    for name, number in zip(("grids", "stores"), bases, strict=True):
        base = build(site / name / file_name(f"base{number}"), PART)
        high = build(site / name / file_name("high"), USES_PART, base, flags=runpath("$ORIGIN"))
        native_wheel(site, name, USES_PART, base, high)
    found = [(each.severity, sorted(each.packages)) for each in problems("grids", "stores")]
    assert found == ([] if bases == "11" else [("warning", ["grids", "stores"])])


@pytest.mark.portable
def test_the_files_with_one_problem_are_counted_without_their_absent_libraries(site, tmp_path):
    for name in ("a", "b"):
        absent = build(tmp_path / file_name(f"absent{name}"), PART)
        build(site / "fast" / file_name(name), USES_PART, absent)
    native_wheel(site, "fast")
    (problem,) = problems("fast")
    assert ". 2 files have such a problem" in problem.message
    assert all(file_name(f"absent{name}") in problem.message for name in "ab")


@pytest.mark.portable
def test_a_package_in_an_inner_site_packages_is_imported(site, on_path, away):
    inner = site / "tools.prefix/lib/site-packages"
    core = native_package(inner, "robots", USES_PART, away)
    wheel(site, "robots", "1.0", core.parent)
    on_path(inner)
    assert kinds(problems("robots")) == [("import-failed", "error")]
