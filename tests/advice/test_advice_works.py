"""Each test follows the advice in an error, and sees the load succeed."""

import ast
import ctypes
import os
import re
import shlex

import pytest

import safeload
from support import (
    PART,
    SEGFAULT,
    USES_PART,
    WINDOWS,
    as_json,
    build,
    c_string,
    command,
    extension,
    failure,
    file_name,
    native_wheel,
    on_load,
    python,
    wheel,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def fix_in(error):
    return str(error).rpartition("Fix: ")[2]


def advised_call(error):
    return re.search(r"safeload\.load\(.*", fix_in(error))[0]


def advised_variables(error):
    settings = re.findall(r"^ *([A-Z_]+=.*)", fix_in(error), re.MULTILINE)
    return [dict(word.split("=", 1) for word in shlex.split(line)) for line in settings]


def failed_import(name):
    with pytest.raises(safeload.UnsafeImportError) as caught:
        safeload.import_module(name)
    return caught.value


@pytest.mark.quick
def test_a_dependency_where_the_loader_does_not_look(site):
    wheel(site, "parts", "1.0", part := build(site / "my parts" / file_name("part"), PART))
    native_wheel(site, "fast", USES_PART, part)
    error = failed_import("fast")
    assert f"is at {part}" in str(error)
    env = {"PYTHONPATH": site}
    python(f"{advised_call(error)}; import fast", env=env)
    if WINDOWS:
        folder = ast.literal_eval(re.search(r"add_dll_directory\((.*?)\)", fix_in(error))[1])
        python("os.add_dll_directory(sys.argv[1]); import fast", folder, env=env)
    else:
        (variables,) = advised_variables(error)
        python("import fast", env=env | variables)


def test_an_extension_for_another_release_quotes_the_requirement(site, tmp_path):
    old = build(tmp_path / "old" / file_name("tensor"), "void _ZN6tensor3oldEv(void) {}")
    wheel(site, "tensor", "2.14", build(site / "vision" / old.name))
    source = "void _ZN6tensor3oldEv(void); void *used = _ZN6tensor3oldEv;"
    core = native_wheel(site, "vision", source, old)
    wheel(site, "vision", "0.20", core, requires=["tensor>=2.5,<2.6"])
    # Wine's loader lets a missing import through, so there only `load` sees it.
    error = failure(core) if WINDOWS else failed_import("vision")
    assert "tensor::old (" in str(error)
    assert "vision 0.20 requires tensor<2.6,>=2.5, and tensor 2.14 is installed" in str(error)
    assert "tensor<2.6,>=2.5" in fix_in(error).partition("Or: ")[0]


@pytest.mark.quick
@pytest.mark.portable
def test_a_lost_dependency_is_installed_again_with_its_package(site):
    part = build(site / "fast" / file_name("part"), PART)
    native_wheel(site, "fast", USES_PART, part)
    part.unlink()
    advised = fix_in(failed_import("fast")).splitlines()[0]  # Windows' own error follows
    assert advised.endswith(" --force-reinstall --no-deps fast==1.0")


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_file_that_crashes_as_it_was_shipped_is_not_installed_again(site):
    core = native_wheel(site, "fast", on_load("abort();"))
    assert "use another version" in fix_in(failure(core))
    with core.open("ab") as file:
        file.write(b"changed")
    assert "--force-reinstall" in fix_in(failure(core))


@pytest.mark.safeload(per="module")
def test_an_illegal_instruction_means_another_processor(site):
    error = failure(native_wheel(site, "fast", on_load("__builtin_trap();")))
    assert ("another processor" in str(error), "reinstall" in str(error)) == (True, False)


@pytest.mark.safeload(per="module")
@linux
def test_a_newer_glibc_names_this_systems(copies):
    (copies.root / "versions").write_text("GLIBC_2.99 { global: part; };")
    flags = ["-nostdlib", f"-Wl,--version-script={copies.root}/versions"]
    libc = build(copies.root / "new/libc.so.6", PART, flags=flags)
    error = failure(copies.build(USES_PART, libc, flags=["-nostdlib"]))
    assert f"this system has {os.confstr('CS_GNU_LIBC_VERSION')}" in str(error)
    assert "newer image" in fix_in(error)


@linux
def test_both_cures_for_static_tls_work(copies):
    storage = '__thread char big[1 << 16] __attribute__((tls_model("initial-exec")));'
    error = failure(copies.build(storage + "char *get(void) { return big; }"))
    cures = advised_variables(error)
    assert [name for cure in cures for name in cure] == ["GLIBC_TUNABLES", "LD_PRELOAD"]
    for cure in cures:
        assert (
            python("print(safeload.load(sys.argv[1]).cdll.answer())", copies.first, env=cure)
            == "42"
        )


@pytest.mark.safeload(per="module")
@linux
@pytest.mark.parametrize("symbol", ["part", "zlibVersion"])
def test_an_undeclared_dependency_is_named(site, symbol):
    build(site / "fast/libpart.so", PART)
    native_wheel(site, "fast", f"int {symbol}(void); void *used = {symbol};")
    done = command("-c", "import safeload; safeload.import_module('fast')", cwd=site)
    python(f"{advised_call(done.stderr)}; import fast", cwd=site)


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_check_that_crashes_is_no_reason_to_replace_the_file(copies):
    error = failure(copies.second, check=lambda library: os._exit(3))
    assert "in the caller's check" in str(error)
    assert fix_in(error).startswith("make sure that the check")


@linux
def test_a_check_that_needs_the_global_scope(copies):
    plug_in = copies.other("first", "plugin", USES_PART)
    start = f"if (!dlopen({c_string(plug_in)}, RTLD_NOW)) {SEGFAULT}"
    copies.build(f"#include <dlfcn.h>\n{PART} int start(void) {{ {start} return 0; }}")

    def check(library):
        library.start()

    assert "scope='global'" in fix_in(failure(copies.first, check=check))
    assert isinstance(safeload.load(copies.first, check=check, scope="global").cdll, ctypes.CDLL)


def fix_of_check(*names, **variables):
    (problem,) = as_json("check", *names, status=1, env=variables)["problems"]
    return problem["message"], problem["remedy"]


@linux
@pytest.mark.parametrize("has_newer_copy", [True, False])
def test_an_older_copy_on_the_library_path_is_named(site, tmp_path, has_newer_copy):
    newer = build(tmp_path / "system" / file_name("part"), PART)
    older = build(tmp_path / "legacy" / newer.name)
    native_wheel(site, "adapter", USES_PART, newer)
    folders = [older.parent, newer.parent] if has_newer_copy else [older.parent]
    env = {"PYTHONPATH": site, "LD_LIBRARY_PATH": ":".join(map(str, folders))}
    message, fix = fix_of_check("adapter", **env)
    assert str(older) in message
    assert "from LD_LIBRARY_PATH" in message
    assert ("tried in a child" in fix) == has_newer_copy
    if has_newer_copy:
        assert fix.startswith(f"remove {older.parent} from LD_LIBRARY_PATH")
        python("import adapter", env=env | {"LD_LIBRARY_PATH": newer.parent})
        python(f"{advised_call(fix)}; import adapter", env=env)


@linux
def test_a_newer_copy_goes_before_the_import_that_loads_the_older(site, tmp_path):
    newer = build(site / "solver" / file_name("part"), PART)
    native_wheel(site, "solver", USES_PART, newer)
    native_wheel(site, "legacy", "", build(site / "legacy" / newer.name))
    error = command(
        "-c", "import legacy, safeload; safeload.import_module('solver')", cwd=site
    ).stderr
    assert "import solver before legacy" in fix_in(error)
    python("import solver, legacy", cwd=site)
    python(f"{advised_call(error)}; import legacy, solver", cwd=site)


@linux
def test_two_libraries_that_need_each_other_get_no_advice(site):
    core = build(site / "math/libcore.so", "void thread(void), *p = thread; void core(void) {}")
    build(site / "math/libthread.so", "void core(void), *q = core; void thread(void) {}")
    wheel(site, "math-libs", "1.0", site / "math")
    error = str(failure(core))
    assert ("libthread.so first does not help" in error, "Fix:" in error) == (True, False)


@linux
def test_an_order_of_imports_that_fails_too_is_not_advised(site):
    declarations = (
        "void *PySys_GetObject(char *), *PyErr_NoMemory(void); extern char _Py_NoneStruct;"
    )
    register = 'if (PySys_GetObject("point")) return PyErr_NoMemory(); PySys_SetObject("point", &_Py_NoneStruct)'
    for name in ("geo", "mesh"):
        native_wheel(site, name, declarations, on_init=register)
    (problem,) = safeload.check_environment(["geo", "mesh"]).problems
    assert (problem.kind, "before" in problem.remedy) == ("import-order", False)


@linux
def test_every_library_is_looked_for_before_a_folder_is_advised(site, tmp_path):
    base = build(site / "base" / file_name("base"))
    part = build(site / "parts" / file_name("part"), PART, base)
    native_wheel(site, "fast", USES_PART, part)
    wheel(site, "parts", "1.0", part)
    message, fix = fix_of_check("fast", PYTHONPATH=site)
    assert (f"needs {base.name}, which was not found" in message, "tried" in fix) == (True, False)

    wheel(site, "base", "1.0", base)
    (variables,) = advised_variables(fix_of_check("fast", PYTHONPATH=site)[1])
    python("import fast", cwd=site, env=variables)


@linux
def test_a_plug_in_whose_dependency_the_loader_does_not_find(site):
    wheel(site, "parts", "1.0", part := build(site / "parts" / file_name("part"), PART))
    plug_in = build(site / "runtime" / file_name("provider"), USES_PART, part)
    native_wheel(site, "runtime")
    (problem,) = safeload.check_environment("runtime").problems
    assert (problem.severity, f"is at {part}" in problem.message) == ("note", True)
    (variables,) = advised_variables(problem.remedy)
    python("import ctypes; ctypes.CDLL(sys.argv[1])", plug_in, env=variables)


@linux
@pytest.mark.parametrize("has_fitting_copy", [True, False])
def test_an_earlier_call_is_advised_only_if_it_finds_a_copy_that_fits(copies, has_fitting_copy):
    ctypes.CDLL(str(copies.build()))
    build(copies.second, PART if has_fitting_copy else "")
    error = failure("widget", search=copies.search, symbols=["part"])
    assert ("Fix: load it before whatever loads" in str(error)) == has_fitting_copy


@linux
def test_a_remedy_grows_until_the_whole_import_passes(site):
    for name in ("a", "b"):
        wheel(site, name, "1.0", part := build(site / name / file_name(name)))
        extension(site / "fast", f"_{name}", "", part)
    (site / "fast/__init__.py").write_text("from . import _a, _b")
    wheel(site, "fast", "1.0", site / "fast")
    (variables,) = advised_variables(fix_of_check("fast", PYTHONPATH=site)[1])
    python("import fast", cwd=site, env=variables)


@linux
def test_a_folder_that_would_replace_a_loaded_library_is_not_advised(site, tmp_path):
    ctypes.CDLL(str(build(tmp_path / file_name("base"))))
    part, _ = (build(site / "parts" / file_name(name), PART) for name in ("part", "base"))
    wheel(site, "parts", "1.0", site / "parts")
    native_wheel(site, "fast", USES_PART, part)
    fix = fix_in(failed_import("fast"))
    assert ("safeload.load(" in fix, "LD_LIBRARY_PATH" in fix) == (True, False)
