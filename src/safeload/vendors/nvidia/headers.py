"""Whether the headers that `locate` gives are of the release of nvrtc, which will compile them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from ... import catalog
from ..._util import files
from ..._util.versions import numbers_in
from ...binary import Binary
from ...errors import NotFoundError
from ...results import Conflict
from . import libraries, release
from .locate import locate_all


def conflicts(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    """Warn if nvrtc and the runtime's headers differ in their major or minor."""
    for compiler in libraries.named(binaries, "nvrtc"):
        header = _runtime_header(release.cuda_of(compiler)) or _runtime_header(None)
        defined = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", files.contents(header or ""))
        wanted = numbers_in(catalog.version_of(compiler) or "")[:2]
        if header is None or defined is None or len(wanted) < 2:
            continue
        found = int(defined[1]) // 1000, int(defined[1]) % 1000 // 10
        if found != wanted:
            yield Conflict(
                "mixed-release",
                "warning",
                (compiler.path, header),
                f"{catalog.describe(compiler)} would compile the headers of CUDA "
                f"{found[0]}.{found[1]}, in {os.path.dirname(header)}",
                f"install the runtime's headers for CUDA {wanted[0]}.{wanted[1]}, "
                f"or nvrtc {found[0]}.{found[1]}",
            )


def _runtime_header(cuda: int | None) -> str | None:
    try:
        return os.path.join(locate_all("headers", "cudart", cuda)[0].path, "cuda_runtime_api.h")
    except NotFoundError:
        return None
