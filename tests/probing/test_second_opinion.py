"""A plug-in that crashes only until its package has been initialised is not blamed."""

import ctypes

import pytest

import safeload
from support import build, file_name, native_package, on_load, runpath

pytestmark = pytest.mark.safeload


@pytest.fixture
def provider(site):
    source = "static int n; void start(void) { n = 1; } void use(void) { if (!n) abort(); }"
    hub = build(site / "engine" / file_name("hub"), source)
    native_package(site, "engine", "", hub, on_init="start()")
    path = site / "engine" / file_name("provider")
    return build(path, on_load("use();"), hub, flags=runpath("$ORIGIN"))


def test_the_plug_in_loads_only_after_the_import(provider):
    assert not safeload.probe(provider).ok
    __import__("engine")
    assert safeload.load(provider).cdll.answer() == 42


def test_later_probes_mirror_the_plug_in_too(provider, copies, caplog):
    __import__("engine")
    ctypes.CDLL(str(provider))
    copies.build("", provider)
    copies.takes_first()
    assert caplog.text == ""


@pytest.mark.parametrize("call", ["ctypes.CDLL", "safeload.load"])
def test_a_package_may_load_its_plug_in_while_it_is_imported(provider, call):
    with provider.with_name("__init__.py").open("a") as source:
        source.write(f"import ctypes, safeload; plug_in = {call}({str(provider)!r})")
    with safeload.guard(strict=True):
        assert __import__("engine").plug_in
