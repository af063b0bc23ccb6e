"""A vendor that the engine has never heard of gets folders, versions, rules and advice."""

import pytest

import safeload
from safeload import catalog
from safeload.base.problems import Problem, either
from support import LIB, PART, USES_PART, build, failure, file_name, preload

pytestmark = [pytest.mark.safeload, pytest.mark.portable]


class Acme(catalog.Vendor):
    entries = (
        catalog.Entry("anvil", "acme-anvil", version_call=("pair", "anvilVersion")),
        catalog.Entry("rocket", "acme-rocket"),
    )
    layout = catalog.Layout(folders=(LIB,), variables=("ACME_HOME",))

    def binding_conflicts(self, bindings, importer_of):
        for dependent, provider in bindings:
            if "recalled" in provider.path:
                paths = (dependent.path, provider.path)
                yield Problem(
                    "recalled", "error", paths, "it was recalled", (), either("return it")
                )


@pytest.fixture(autouse=True)
def acme(tmp_path, monkeypatch):
    catalog.register(Acme())
    monkeypatch.setenv("ACME_HOME", str(tmp_path))


def test_its_variable_and_its_version_call_are_used(tmp_path):
    source = "int anvilVersion(int *major, int *minor) { *major = 3; *minor = 14; return 0; }"
    path = build(tmp_path / LIB / file_name("anvil"), source)
    library = safeload.load("ANVIL", version=">=3")
    assert (library.path, library.found_via, library.version) == (str(path), "toolkit", "3.14")


@pytest.mark.quick
def test_its_rule_stops_a_load_and_is_reported(tmp_path):
    preload(anvil := build(tmp_path / "recalled" / file_name("anvil"), PART))
    rocket = build(tmp_path / LIB / file_name("rocket"), USES_PART, anvil)
    (attempt,) = failure("rocket").attempts
    assert (attempt.status, attempt.culprit) == ("conflict", str(anvil))
    problem, *_, fix = attempt.message.splitlines()
    assert (problem, fix) == ("it was recalled", "Fix: return it")
    preload(rocket)
    assert [conflict.kind for conflict in safeload.conflicts()] == ["recalled"]


def test_its_package_is_named_when_a_library_is_absent():
    assert "Fix: install acme-rocket" in str(failure("rocket"))
