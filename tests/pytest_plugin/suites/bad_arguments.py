"""Markers that are wrong in each way, and a test after them."""

import pytest

WRONG = [
    pytest.mark.safeload("nvrtc", verison=">=12"),
    pytest.mark.safeload(per="class"),
    pytest.mark.safeload(env=["A=B"]),
    pytest.mark.safeload(env={"N": 1}),
    pytest.mark.safeload(env={"A=B": "c"}),
    pytest.mark.safeload("nvrtc", "cudart", version=">=12"),
    pytest.mark.safeload(symbols="f"),
    pytest.mark.safeload(scope="module"),
]


@pytest.mark.xfail(reason="a wrong marker fails all the same")
@pytest.mark.parametrize("n", [pytest.param(n, marks=mark) for n, mark in enumerate(WRONG)])
def test_wrong(n):
    pass


def test_after():
    pass
