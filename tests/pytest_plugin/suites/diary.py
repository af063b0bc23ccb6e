"""A conftest that notes in $DIARY which process ran each test and fixture."""

import os

import pytest


def note(event):
    if "DIARY" in os.environ:
        with open(os.environ["DIARY"], "a") as diary:
            diary.write(f"{os.getpid()} {event}\n")


@pytest.fixture(scope="module", autouse=True)
def for_the_module():
    note("up")
    yield
    note("down")


@pytest.fixture(scope="class")
def for_the_class():
    note("class-up")
    yield
    note("class-down")


@pytest.fixture(autouse=True)
def for_the_test(request):
    note(request.node.name)
