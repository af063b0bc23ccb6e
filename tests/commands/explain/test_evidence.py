"""After a failure `explain` shows what it saw, and it claims no more."""

import pytest

from support import build, c_string, file_name, native_wheel, stand_in, wheel

pytestmark = pytest.mark.linux
DLFCN = "#include <dlfcn.h>\n"


def test_the_spellings_of_one_library_are_one_note_without_a_fix(explain):
    names = "libshaper.so", "libshaper.so.0", "libshaper.dylib"
    calls = " || ".join(f'dlopen("{name}", RTLD_NOW)' for name in names)
    explain.engine(f"{DLFCN}int go(void) {{ return {calls}; }}")
    (problem,) = explain.run("library().go(); {}['typo']").report["problems"]
    assert (problem["severity"], problem["remedy"]) == ("note", "")
    assert "could not open libshaper.so" in explain.text
    assert ("tried libshaper.so.0" in explain.text, "dylib" in explain.text) == (True, False)


def test_the_last_load_before_an_exception_about_a_library_has_its_fix(explain):
    explain.engine(f'{DLFCN}void go(void) {{ dlopen("libzbar.so.99", RTLD_NOW); }}')
    explain.run("library().go(); raise RuntimeError('a library is not found')")
    assert explain.fix.startswith("install libzbar.so.99")


def test_the_variable_that_a_path_came_from_is_named(explain):
    home = explain.root / "vm/bin"
    explain.engine(f"{DLFCN}void go(void) {{ dlopen({c_string(home / 'libvm.so')}, RTLD_NOW); }}")
    explain.run("library().go(); sys.exit(1)", VM_HOME=home)
    assert "starts with the value of VM_HOME" in explain.text


def test_a_plug_in_of_another_package_is_blamed_for_the_crash_that_follows(explain):
    plug_in = build(explain.site / "vision" / file_name("screen"))
    wheel(explain.site, "vision", "4.0", plug_in)
    explain.engine(f"{DLFCN}void go(void) {{ dlopen({c_string(plug_in)}, RTLD_NOW); abort(); }}")
    (problem,) = explain.run("library().go()").report["problems"]
    assert problem["packages"] == ["vision", "engine"]
    assert explain.fix.startswith("use a build of vision without that plug-in")


def test_a_fault_in_the_records_is_a_note_after_a_failure(explain):
    native_wheel(explain.site, "base"), native_wheel(explain.site, "fast", requires=["base>1"])
    explain.run("import fast, base; {}['typo']")
    assert ("fast 1.0 requires base>1" in explain.text, explain.fix) == (True, "")


@pytest.mark.parametrize(
    ("ending", "severity"), [("{}['typo']", "note"), ("raise OSError('bad library')", "error")]
)
def test_a_conflict_is_only_a_note_after_an_unrelated_exception(explain, ending, severity):
    light = stand_in(explain.root / "a", "cublasLt", "13.0.0", soname="libcublasLt.so.13")
    full = stand_in(explain.root / "b", "cublas", "13.1.0", "", light, soname="libcublas.so.13")
    explain.run(f"ctypes.CDLL({str(light)!r}), ctypes.CDLL({str(full)!r})\n{ending}")
    assert [(each["kind"], each["severity"]) for each in explain.report["problems"]] == [
        ("mixed-release", severity)
    ]
