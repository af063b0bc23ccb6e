"""The facts about packages, which the guard, `import_module`, `doctor` and `check` all give."""

import json
import sys
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

import safeload
from support import (
    PART,
    USES_PART,
    build,
    cli,
    command,
    failure,
    file_name,
    native_wheel,
    on_load,
    wheel,
)

linux = pytest.mark.linux
needs_notes = pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
API = "void *PyImport_ImportModule(char *), *PyErr_NoMemory(void);"
WAYS = ["check", "doctor", "import_module", "guard"]


def diagnosis(way, name, site):
    """What one of the four ways says of a failing import."""
    env = {"PYTHONPATH": site}
    if way == "import_module":
        done = command("-c", f"import safeload; safeload.import_module({name!r})", env=env)
    elif way == "guard":
        done = cli("run", sys.executable, "-c", f"import {name}", env=env)
    else:
        done = cli(way, *(["--import"] if way == "doctor" else []), name, env=env)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout + done.stderr


@needs_notes
@pytest.mark.portable
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("phase", ["on_init", "on_exec"])
def test_an_init_function_that_refuses_its_peer(site, way, phase):
    native_wheel(site, "arrays", version="2.4"), native_wheel(site, "bystander")
    result = "0" if phase == "on_init" else "-1"
    refuse = f'PyImport_ImportModule("arrays"); PyErr_NoMemory(); return {result}'
    native_wheel(site, "tables", API, requires=["arrays>=1.2"], **{phase: refuse})
    (site / "tables/__init__.py").write_text("import arrays, bystander\nfrom . import _core")
    text = diagnosis(way, "tables", site)
    assert "belongs to tables 1.0, and uses arrays 2.4" in text
    assert ("--no-deps tables\n" in text, "arrays<2" in text, "bystander 1" in text) == (
        True,
        True,
        False,
    )


@needs_notes
@linux
@pytest.mark.parametrize("way", WAYS)
def test_a_dependency_that_another_wheel_has_overwritten(site, way):
    wheel(site, "comm-cu13", "1.0", part := build(site / "comm" / file_name("part"), PART))
    core = native_wheel(site, "tensor", USES_PART, part)
    core.with_name(part.name).symlink_to(part)
    wheel(site, "comm-cu12", "1.0", build(part))
    text = diagnosis(way, "tensor", site)
    assert "comm-cu12 1.0 and comm-cu13 1.0 overwrite each other" in text
    assert "Fix: uninstall comm-cu12, and then restore comm-cu13" in text


@needs_notes
@linux
@pytest.mark.parametrize("way", WAYS)
def test_a_build_for_another_build_of_its_peer(site, tmp_path, way):
    cpu = build(site / "tensor" / file_name("tensor"))
    native_wheel(site, "tensor", "", cpu, version="2.13+cpu")
    absent = [build(tmp_path / file_name(name, 13)) for name in ("nvrtc", "tensor_cuda")]
    uses = "int answer(void), (*used)(void) = answer;"
    native_wheel(site, "decoder", uses, *absent[::-1], cpu, requires=["tensor"])
    (site / "decoder/__init__.py").write_text("import tensor\nfrom . import _core")
    text = diagnosis(way, "decoder", site)
    assert f"{absent[1].name} is named like the files of tensor 2.13+cpu" in text
    assert "cuda-toolkit" not in text


@pytest.mark.portable
@pytest.mark.parametrize("way", WAYS[:3])
def test_the_files_that_an_import_tries_in_turn_are_one_failure(site, tmp_path, way):
    absent = [build(tmp_path / file_name("media", major), PART) for major in (8, 7)]
    files = [
        build(site / "player" / file_name(f"player{n}"), USES_PART, each)
        for n, each in enumerate(absent)
    ]
    code = f"""
import contextlib, ctypes
for path in {list(map(str, files))!r}:
    with contextlib.suppress(OSError): ctypes.CDLL(path)
raise ImportError("no back end")
"""
    (site / "player/__init__.py").write_text(code)
    wheel(site, "player", "1.0", site / "player")
    text = diagnosis(way, "player", site)
    assert f"also tried {files[1].name}, which needs {absent[1].name}" in text
    assert (absent[0].name in text, text.count("Fix:")) == (True, 1)


@linux
@pytest.mark.parametrize("way", WAYS[:3])
@pytest.mark.parametrize("majors", [(99, 98), (99,)])
def test_no_command_guesses_between_the_majors_that_an_import_tries(site, way, majors):
    code = f"""
import contextlib, ctypes
for major in {majors}:
    with contextlib.suppress(OSError): ctypes.CDLL(f"libcublas.so.{{major}}")
raise ImportError("no back end")
"""
    native_wheel(site, "arrays")
    (site / "arrays/__init__.py").write_text(code)
    text = diagnosis(way, "arrays", site)
    has_one_major = len(majors) == 1
    assert ("cuda-toolkit[cublas]==99.*" in text) == has_one_major
    assert ("install libcublas.so.99 or libcublas.so.98" in text) != has_one_major


@pytest.mark.portable
@pytest.mark.parametrize("way", ["check", "doctor"])
def test_what_the_package_prints_is_kept_without_its_traceback(site, way):
    source = API + "void PySys_WriteStderr(char *, ...);"
    talk = r'PySys_WriteStderr("Install arrays<2.\n"); for (int i = 0; i < 20; i++) PySys_WriteStderr("  File x\n");'
    native_wheel(site, "vision", source, on_init=talk + "return PyErr_NoMemory()")
    text = diagnosis(way, "vision", site)
    assert ("Install arrays<2" in text, "File x" in text) == (True, False)


@linux
@pytest.mark.parametrize(
    ("suffix", "change", "target"),
    [
        (".cpython-39-x86_64-linux-gnu.so", lambda data: data, "Python"),
        (".abi3.so", lambda data: data[:18] + b"\xf3\0" + data[20:], "processor"),
        (".cp311-win_amd64.pyd", lambda data: b"MZ" + data, "system"),
    ],
)
def test_a_wheel_for_something_else_has_both_tags(site, suffix, change, target):
    core = native_wheel(site, "schema")
    core.with_name(f"_core{suffix}").write_bytes(change(core.read_bytes()))
    core.unlink()
    info = wheel(site, "schema", "1.0", site / "schema")
    if "abi3" not in suffix:
        own_tag = EXTENSION_SUFFIXES[0].strip(".").removesuffix(".so")
        assert own_tag in diagnosis("check", "schema", site)
    (info / "WHEEL").write_text("Wheel-Version: 1.0\nTag: cp39-abi3-other_machine\n")
    text = diagnosis("check", "schema", site)
    assert f"a wheel for another {target}: its tag is cp39-abi3-other_machine, and this" in text
    assert "damaged" not in text


@pytest.mark.portable
def test_a_wheel_that_is_given_to_probe_is_called_a_wheel(tmp_path):
    name = "fast-1.0-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("fast.py", "")
    (result,) = json.loads(cli("probe", name, "--json", cwd=tmp_path).stdout)
    assert result["attempts"][0]["message"].startswith("is a wheel")


@pytest.mark.portable
def test_a_file_that_is_as_shipped_is_not_installed_again(site):
    (site / "fast").mkdir()
    (placeholder := site / "fast" / file_name("part")).write_text("a placeholder")
    wheel(site, "fast", "1.0", placeholder)
    assert "just as fast 1.0 shipped it" in str(failure(placeholder))


@linux
def test_check_does_not_say_that_a_hazard_is_undone(site):
    native_wheel(site, "fast", "#include <fenv.h>\n" + on_load("fesetround(FE_UPWARD);"))
    (problem,) = safeload.check_environment("fast").problems
    assert problem.message.endswith("(it changes flush-to-zero, rounding or traps)")


@linux
def test_explaining_a_swallowed_exception_changes_nothing_for_the_program(site):
    native_wheel(site, "arrays")
    source = API + "void *PyObject_CallMethod(void *, char *, char *);"
    refuse = 'PyImport_ImportModule("arrays"); return PyObject_CallMethod(PyImport_ImportModule("__main__"), "refuse", 0)'
    native_wheel(site, "tables", source, on_init=refuse)
    for name in ("json", "shlex", "sysconfig"):
        (site / f"{name}.py").write_text("print('the program never imports this')")
    (site / "app.py").write_text("""
import dataclasses
@dataclasses.dataclass(frozen=True)
class Frozen(Exception): pass
def refuse(): raise Frozen
try: import tables
except Frozen: print("caught")
""")
    done = cli("run", sys.executable, site / "app.py")
    assert (done.stdout, done.stderr) == ("caught\n", "")
