"""Reads the `safeload` marks of a test, and checks their arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pytest

from ..commands.isolated import Recipe
from ..engine import request

_KEYWORDS = (*request.SHARED_KEYS, *request.MEMBER_KEYS, "per", "env")


def marks_of(item: pytest.Item) -> list[pytest.Mark]:
    """List a test's marks, from the module's to the function's own."""
    return list(item.iter_markers("safeload"))[::-1]


class Marker:
    """The combined marks of a test. Targets add up. For `per` and `env`, the closest mark wins.

    A bad argument raises TypeError or ValueError.
    """

    def __init__(self, marks: list[pytest.Mark]) -> None:
        self.is_shared = False
        variables: dict[str, str | None] = {}
        for mark in marks:
            _check_keywords(mark)
            if "per" in mark.kwargs:
                self.is_shared = _parse_per(mark.kwargs["per"])
            variables.update(request.parse_variables(mark.kwargs.get("env")))
        # Parsed here, since a check in a target would make the child import the test's module.
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():  # such as SAFELOAD_CUDA
                patch.setenv(name, value or "")
            requests = [each for mark in marks for each in _parse_targets(mark)]
        self.recipe = Recipe(requests=requests, variables=variables)


def _check_keywords(mark: pytest.Mark) -> None:
    for keyword in mark.kwargs:
        if keyword not in _KEYWORDS:
            raise TypeError(f"unknown keyword {keyword!r}; the marker takes {', '.join(_KEYWORDS)}")


def _parse_per(per: object) -> bool:
    if per not in ("test", "module"):
        raise ValueError(f"per must be 'test' or 'module', not {per!r}")
    return per == "module"


def _parse_targets(mark: pytest.Mark) -> list[request.Request]:
    shared = _pick(mark, request.SHARED_KEYS)
    requests: list[tuple[Any, request.Request]] = []
    for targets in mark.args or [()]:  # with no target, this still checks the keywords
        requests += request.parse_many(targets, **shared).items()
    own = _pick(mark, request.MEMBER_KEYS)
    if not own:
        return [each for _, each in requests]
    keyword = next(iter(own))
    if not requests:
        raise TypeError(f"{keyword} needs a target, as in safeload('nvrtc', {keyword}=...)")
    if len(requests) > 1 or any(isinstance(targets, Mapping) for targets in mark.args):
        raise TypeError(
            f"{keyword} needs a single target. For several, write {{target: {{{keyword!r}: ...}}}}"
        )
    [(target, _)] = requests
    return [request.parse(target, **shared, **own)]


def _pick(mark: pytest.Mark, keywords: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in mark.kwargs.items() if key in keywords}
