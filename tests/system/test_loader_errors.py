"""Each refusal by the system loader gets the right status, and names what is missing."""

import pytest

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux
windows = pytest.mark.windows


@pytest.mark.quick
def test_a_missing_dependency_is_named_with_its_dependent(copies):
    deep = copies.other("gone", "deep", "int deep(void) { return 1; }")
    part = copies.other("first", "part", "int deep(void); int part(void) { return deep(); }", deep)
    copies.build("int part(void); int f(void) { return part(); }", part)
    deep.unlink()
    assert f"{part} needs {deep.name}" in copies.falls_through("missing-dependency").message


@pytest.mark.quick
def test_an_undefined_symbol_is_named_with_its_dependent(copies):
    part = copies.other("first", "part", "int newer(void) { return 1; }")
    copies.build("int newer(void); int f(void) { return newer(); }", part)
    copies.other("first", "part")
    attempt = copies.falls_through("undefined-symbol")
    assert f"{copies.first} needs newer" in attempt.message
    assert attempt.culprit is None


@linux
def test_a_missing_symbol_version_is_named(copies, tmp_path):
    def part(version):
        (tmp_path / "map").write_text(f"{version} {{ global: *; }};")
        flags = [f"-Wl,--version-script={tmp_path}/map"]
        return copies.other("first", "part", "int part(void) { return 1; }", flags=flags)

    copies.build("int part(void); int f(void) { return part(); }", part("V2"))
    part("V1")
    assert "V2" in copies.falls_through("undefined-symbol").message


@linux
def test_static_tls_is_a_load_error(copies):
    copies.build(
        '__thread char big[1 << 20] __attribute__((tls_model("initial-exec")));'
        "char *f(void) { return big; }"
    )
    assert "TLS" in copies.falls_through("load-error").message


@windows
def test_a_dllmain_that_refuses_is_a_load_error(copies):
    copies.build("int DllMain(void *module, int why, void *reserved) { return 0; }")
    assert "1114" in copies.falls_through("load-error").message
