"""Loads the first of several targets that works, as when a program has several back ends."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.errors import LoadError, NotFoundError, ProbeUnavailableError, SafeloadError
from ..base.results import Attempt, Library
from . import calls
from .mirror import Mirror
from .request import Request


def load_first(requests: Sequence[Request], mirror: Mirror) -> Library:
    """Return the first target's library that loads, with the attempts on every target tried."""
    errors: list[SafeloadError] = []
    attempts: tuple[Attempt, ...] = ()
    for request in requests:
        try:
            library = calls.already_met(request) or calls.load_all([request], mirror)[0]
        except (LoadError, ProbeUnavailableError) as error:
            errors.append(error)
            attempts += error.attempts if isinstance(error, LoadError) else ()
        else:
            return library._replace(attempts=attempts + library.attempts)

    names = ", ".join(request.target.name for request in requests)
    text = "\n".join([f"cannot load any of {names}", *map(str, errors)])
    if any(isinstance(error, ProbeUnavailableError) for error in errors):
        raise ProbeUnavailableError(text)
    raise LoadError(text, attempts) if attempts else NotFoundError(text)
