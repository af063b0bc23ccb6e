"""The text of a failure: the numbered trail of what was tried, why each failed, and what to do."""

from __future__ import annotations

from .. import catalog
from .._util import files
from .._util.text import printable
from ..errors import LoadError, NotFoundError, ProbeUnavailableError, SafeloadError
from ..search import places
from ..system import loader
from . import remedies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..request import Request
    from ..results import Attempt
    from .choice import Choice

_OUTPUT_LINES = 3


def error_for(choice: Choice) -> SafeloadError:
    from .._util.wording import plural

    request, attempts = choice.request, choice.attempts
    if not attempts:
        return NotFoundError(not_found(request))
    name, count = printable(request.target.name), plural(len(attempts), "candidate")
    if any(verdict.is_unproven for verdict in choice.verdicts):
        return ProbeUnavailableError(
            f"no verdict on {name}: {count}, none proven\n{trail(attempts)}"
        )
    text = f"cannot load {name}: {count}, none usable\n{trail(attempts)}"
    if attempts[-1].found_via == "pin":
        text += f"\n  {request.target.pin_variable} pins that file, so no other was tried."
    return LoadError(text, attempts)


def trail(attempts: Sequence[Attempt]) -> str:
    lines = []
    for number, attempt in enumerate(attempts, 1):
        binary = loader.try_read(attempt.path)
        version = binary and catalog.version_of(binary)
        origin = f"{attempt.found_via}, {version}" if version else attempt.found_via
        reason, fix, remedy = attempt.message.partition(remedies.FIX)
        details = (f"{attempt.status}: {reason}" if reason else attempt.status).split("\n")
        if attempt.status in ("crashed", "exited", "timeout"):
            details[1:1] = [f"| {line[:200]}" for line in _last_words(attempt.output)]
        details += [fix.lstrip() + remedy] if fix else []
        lines.append(f"  {number}. {printable(attempt.path)} ({printable(origin)})")
        lines += [f"     {printable(detail)}" for detail in details]
    return "\n".join(lines)


def _last_words(output: str) -> list[str]:
    said = output.partition("Fatal Python error")[0]  # our own stack would say nothing
    return [line for line in said.splitlines() if line.strip()][-_OUTPUT_LINES:]


def not_found(request: Request) -> str:
    from .._util.wording import near_name

    target = request.target
    if target.file:
        is_pin = target.file.found_via == "pin"
        pinned = f", which {target.pin_variable} names," if is_pin else ""
        return printable(f"cannot find {target.name}: {target.file.path}{pinned} does not exist")
    folders = list(dict.fromkeys(places.library_folders(target, request.search)))
    wanted = target.file_name or loader.pattern(target.stems[0])
    major = f" for CUDA {request.cuda}" if request.cuda and target.entry else ""
    lines = [f"cannot find {target.name}: no {wanted}{major} is in any place that was searched"]
    lines += places.describe(folders)
    known = [entry.name for entry in catalog.entries()]
    for name in {name for folder, _ in folders for name in files.listing(folder)}:
        if parsed := loader.parse_name(name):
            known += [name] if target.file_name else parsed.stems
    if not (target.entry and target.stems) and (guess := near_name(target.name, known)):
        lines.append(f"  Did you mean {guess!r}?")
    lines.append(f"  Fix: {remedies.for_absent(target.entry, target.name)}.")
    return "\n".join(map(printable, lines))
