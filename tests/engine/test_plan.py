"""The planner by itself. It reads real files, and loads none."""

import os

import pytest

from safeload import Candidate
from safeload.base.causes import BadFile, Unusable
from safeload.engine.host import Host, dependencies_first
from safeload.engine.planning.dependencies import DependencyFinder
from safeload.engine.planning.planner import make_plan
from safeload.steps.opening import Open
from support import PART, USES_PART, build, file_name, runpath, stand_in

linux = pytest.mark.linux


def plan_for(path, host=None, is_global=False, search=(), avoided=()):
    finder = DependencyFinder(tuple(map(str, search)), frozenset(map(str, avoided)))
    candidate = Candidate(str(path), "path")
    return make_plan(candidate, is_global, host or Host.this_process(), finder)


def opens(*paths):
    return tuple(Open.for_path(str(path)) for path in paths)


def paths_of(binaries):
    return [binary.path for binary in binaries]


@pytest.fixture
def part(tmp_path):
    return build(tmp_path / "elsewhere" / file_name("part"), PART)


@pytest.fixture
def widget(tmp_path, part):
    return build(tmp_path / file_name("widget"), USES_PART, part)


def test_a_library_with_nothing_new_to_bring_in_is_one_open(part):
    plan = plan_for(part)
    assert (plan.opens, paths_of(plan.files), plan.missing) == (opens(part), [str(part)], ())
    assert plan.bindings  # to the C library, which is loaded already


def test_a_dependency_that_the_loader_finds_is_not_preloaded(part):
    widget = build(part.with_name(file_name("widget")), USES_PART, part, flags=runpath("$ORIGIN"))
    plan = plan_for(widget)
    assert (plan.opens, paths_of(plan.files)) == (opens(widget), [str(part), str(widget)])


def test_a_dependency_that_the_loader_would_miss_is_preloaded_in_local_scope(widget, part):
    plan = plan_for(widget, is_global=True, search=[part.parent])
    assert plan.opens == (Open.for_path(str(part)), Open.for_path(str(widget), is_global=True))
    assert [str(widget), str(part)] in map(paths_of, plan.bindings)


def test_a_dependency_that_is_nowhere_is_listed_with_its_dependent(widget, part):
    ((dependent, name),) = plan_for(widget).missing
    assert (dependent.path, name) == (str(widget), part.name)


def test_an_avoided_dependency_gives_way_to_the_next_copy(tmp_path, widget, part):
    other = build(tmp_path / "other" / part.name, PART)
    plan = plan_for(widget, search=[part.parent, other.parent], avoided=[part])
    assert plan.opens == opens(other, widget)


def test_a_dependency_from_an_earlier_plan_is_borrowed(widget, part):
    plan = plan_for(widget, Host.this_process().after(plan_for(part)))
    assert (plan.opens, plan.missing) == (opens(widget), ())
    assert [str(widget), str(part)] in map(paths_of, plan.bindings)


@linux
def test_a_preload_that_inherits_no_rpath_has_its_own_dependency_preloaded(tmp_path, part):
    middle = build(tmp_path / "middle" / file_name("middle"), USES_PART, part)
    rpath = [f"-Wl,--disable-new-dtags,-rpath,{part.parent}"]
    widget = build(tmp_path / file_name("widget"), "", middle, flags=rpath)
    assert plan_for(widget, search=[middle.parent]).opens == opens(part, middle, widget)


def test_a_part_is_preloaded_where_its_library_would_miss_it(tmp_path):
    cudnn, part = stand_in(tmp_path, "cudnn", 9), stand_in(tmp_path, "cudnn_ops", 9)
    assert plan_for(cudnn).opens == opens(part, cudnn)


def test_a_damaged_dependency_is_the_cause(part):
    widget = build(part.with_name(file_name("widget")), USES_PART, part)
    part.write_bytes(b"")
    with pytest.raises(Unusable) as caught:
        plan_for(widget)
    cause = caught.value.cause
    assert (type(cause), cause.file, cause.defect) == (BadFile, str(part), "damaged")


def test_plans_are_equal_until_a_file_changes(widget, part):
    first = plan_for(widget, search=[part.parent])
    assert plan_for(widget, search=[part.parent]) == first
    os.utime(part, (1, 1))
    assert plan_for(widget, search=[part.parent]) != first


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        ({"a": "bc", "b": "d", "c": "d", "d": ""}, "dbca"),
        ({"a": "b", "b": "c", "c": "a"}, "cba"),
        ({"a": "a"}, "a"),
    ],
    ids=["diamond", "cycle", "itself"],
)
def test_each_library_comes_after_its_dependencies(needs, expected):
    assert "".join(dependencies_first("a", lambda name: list(needs[name]))) == expected
