"""`safeload explain` sees every load, and explains the failed ones that matter."""

import re

import pytest

from support import PART, USES_PART, build, c_string, file_name, native_wheel, python, wheel

linux = pytest.mark.linux


def opens(*paths, otherwise=""):
    """C for `go`, which tries some libraries in turn."""
    tries = " || ".join(f"dlopen({c_string(path)}, 2)" for path in paths)
    return f"void *dlopen(char *, int); int go(void) {{ if ({tries}) return 1; {otherwise} return 0; }}"


@linux
@pytest.mark.quick
def test_a_silent_fall_back_has_a_fix_that_works(explain):
    wheel(explain.site, "infer-libs", "10.3", build(explain.site / "infer_libs/libinfer.so.10"))
    library = explain.engine(opens("libinfer.so.10"))
    explain.run("print(library().go())")
    (load,) = [each for each in explain.report["loads"] if each["name"] == "libinfer.so.10"]
    assert (explain.status, explain.output, load["path"], load["by"]) == (
        0,
        "0\n",
        None,
        str(library),
    )
    folders = re.search(r"LD_LIBRARY_PATH=(\S+)", explain.fix)[1]
    assert (
        python(explain.root / "app.py", env=explain.variables | {"LD_LIBRARY_PATH": folders}) == "1"
    )


@linux
def test_the_report_has_each_load_with_the_file_that_asked(explain):
    part = build(explain.root / file_name("part"), PART)
    plug_in = build(explain.root / file_name("plug"), USES_PART, part, flags=["-Wl,-rpath,$ORIGIN"])
    library = explain.engine(opens(plug_in))
    loads = {
        each["name"]: (each["path"], each["by"])
        for each in explain.run("library().go()").report["loads"]
    }
    assert loads[str(plug_in)] == (str(plug_in), str(library))
    assert loads[part.name] == (str(part), str(plug_in))


@linux
@pytest.mark.parametrize("ending", ["", "exit(3);", "abort();"])
@pytest.mark.parametrize("lacks", ["library", "symbol"])
def test_a_plug_in_that_is_refused_is_shown_after_a_failure(explain, ending, lacks):
    links = [build(explain.root / "away" / file_name("part"), PART)] if lacks == "library" else []
    explain.engine(
        opens(build(explain.site / "engine/libscreen.so", USES_PART, *links), otherwise=ending)
    )
    explain.run("library().go()")
    # After a success it is not worth a word, and only a crash ties the failure to it.
    assert ("libengine.so.1 could not open libscreen.so" in explain.text) == bool(ending)
    assert (("needs libpart.so.1" if links else "needs part") in explain.text) == bool(ending)
    assert ("Fix:" in explain.text) == (ending == "abort();" and lacks == "library")


@linux
@pytest.mark.parametrize(("ending", "is_shown"), [("", False), ("exit(3);", True)])
def test_a_library_that_nothing_has_matters_only_before_a_failure(explain, ending, is_shown):
    explain.engine(opens("libnowhere.so.1", otherwise=ending))
    assert ("libnowhere" in explain.run("library().go()").text) == is_shown


@linux
def test_a_refusal_is_no_problem_if_an_alternative_loads(explain):
    part = build(explain.root / "away" / file_name("part"), PART)
    newer = build(explain.site / "engine/libplayer8.so", USES_PART, part)
    explain.engine(opens(newer, build(explain.site / "engine/libplayer7.so")))
    explain.run("library().go()")
    assert (explain.report["problems"], len(explain.text.splitlines())) == ([], 1)


def test_an_uncaught_error_from_an_import_gets_what_check_says(explain):
    native_wheel(explain.site, "arrays", version="2.4")
    source = "void *PyImport_ImportModule(char *), *PyErr_NoMemory(void);"
    native_wheel(
        explain.site,
        "tables",
        source,
        on_init='PyImport_ImportModule("arrays"); return PyErr_NoMemory()',
    )
    (problem,) = explain.run("import tables").report["problems"]
    assert (explain.status, problem["kind"], "arrays 2.4" in problem["message"]) == (
        1,
        "import-failed",
        True,
    )


@pytest.mark.portable
def test_any_other_uncaught_error_gets_no_diagnosis(explain):
    native_wheel(explain.site, "fast")
    explain.run("import fast; 1 / 0")
    assert (explain.status, explain.report["problems"]) == (1, [])


@linux
def test_another_packages_module_of_the_same_name_is_no_alternative(explain):
    wheel(
        explain.site,
        "parts",
        "1.0",
        part := build(explain.site / "parts" / file_name("part"), PART),
    )
    native_wheel(explain.site, "fast", USES_PART, part), native_wheel(explain.site, "good")
    explain.run("import good\ntry: import fast\nexcept ImportError: pass")
    assert f"is at {part}" in explain.text


TRIES_TWO_MAJORS = """
    for major in (99, 98):
        try: ctypes.CDLL(f"libcublas.so.{major}")
        except OSError as error: last = error
    raise last
"""


@linux
def test_no_command_guesses_between_the_majors_that_a_program_tries(explain):
    explain.run(TRIES_TWO_MAJORS)
    assert "install libcublas.so.99 or libcublas.so.98" in explain.text
    assert "cuda-toolkit" not in explain.text


@linux
def test_of_several_majors_the_installed_one_is_explained(explain):
    library = build(explain.site / "nvidia/cublas/lib/libcublas.so.98")
    wheel(explain.site, "nvidia-cublas", "98.0", library)
    explain.run(TRIES_TWO_MAJORS)
    assert "could not open libcublas.so.98" in explain.text
    assert str(library) in explain.text
