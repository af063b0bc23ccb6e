"""After a failure, the library of the host's that makes the difference is named."""

import pytest

import safeload
from support import HANG, SEGFAULT, WINDOWS, crowd, failure, on_load, preload, python, rivals

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.portable
@pytest.mark.parametrize("fate", [SEGFAULT, "_exit(0);", HANG], ids=["crash", "exit", "hang"])
def test_the_culprit_is_found_by_bisection(copies, fate):
    rival, candidate = rivals(copies, fate)
    timeout = 30 if WINDOWS else 12  # a hang is bisected in shares of it
    (attempt,) = failure(candidate, search=rival.parent, timeout=timeout).attempts
    assert attempt.culprit == str(rival)
    assert ("process of its own" in attempt.message) == (fate != HANG)  # no trial ended then


@pytest.mark.quick
@linux
def test_the_advice_to_load_first_works(copies):
    other = copies.other("host", "other", "int *slot(void) { return 0; }")
    copies.build("static int x; int *slot(void) { return &x; }" + on_load("*slot() = 1;"))
    preload(other, "global")
    assert f"Fix: load it before whatever loads {other}" in str(failure(copies.first))
    code = "safeload.load(sys.argv[1]); print(safeload.load(sys.argv[2], scope='global').reused)"
    assert python(code, copies.first, other) == "False"


@pytest.mark.quick
def test_the_culprit_is_the_dependency_and_not_its_dependent(copies):
    old = copies.other("host", "part", f"int part(void) {{ {SEGFAULT} }}")
    safeload.load(
        copies.other("host", "user", "int part(void); int f(void) { return part(); }", old)
    )
    new = copies.other("first", "part", "int part(void) { return 1; }")
    copies.build("int part(void);" + on_load("part();"), new)
    assert failure(copies.first).attempts[0].culprit == str(old)


def test_culprit_of_a_missing_symbol_needs_no_bisection(copies):
    preload(old := copies.other("host", "part"))
    new = copies.other("first", "part", "int part(void) { return 1; }")
    copies.build("int part(void); int f(void) { return part(); }", new)
    attempt = copies.falls_through("undefined-symbol")
    assert attempt.culprit == str(old)
    assert "safeload.load(" not in attempt.message  # no remedy is tried once a candidate passes


@pytest.mark.portable
def test_nobody_is_blamed_for_a_broken_file(copies):
    crowd(copies)
    assert failure(copies.build(on_load(SEGFAULT))).attempts[0].culprit is None
