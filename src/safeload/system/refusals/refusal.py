from __future__ import annotations

from ..._util.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..._hints import Status
    from ...binary import Binary

    Bindings = Sequence[tuple[Binary, Binary]]
    Missing = Sequence[tuple[Binary, str]]


class Refusal(Record):
    status: Status
    message: str
    user: str | None = None  # the file that needs what is missing
    symbol: str | None = None
    provider: str | None = None  # the file that should have had it
    library: str | None = None  # the name of a missing dependency


def missing_dependency(user: str, name: str) -> Refusal:
    return Refusal("missing-dependency", f"{user} needs {name}, which was not found", library=name)


def undefined_symbol(user: str, symbol: str, provider: str | None) -> Refusal:
    lack = f"{provider} lacks" if provider else "is not defined"
    return Refusal(
        "undefined-symbol", f"{user} needs {symbol}, which {lack}", user, symbol, provider
    )
