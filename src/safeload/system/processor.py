"""The processor's instruction sets, which decide whether a build dies of an illegal instruction."""

from __future__ import annotations

import sys

if sys.platform == "win32":
    from .native.windows import kernel32

    # The numbers of IsProcessorFeaturePresent, under the names that Linux gives the features.
    _FEATURES = {"sse2": 10, "ssse3": 36, "sse4_1": 37, "sse4_2": 38, "avx": 39, "avx2": 40}
    _FEATURES |= {"avx512f": 41, "asimd": 19, "atomics": 34, "asimddp": 43}

    def features() -> list[str]:
        """List the features that Windows reports."""
        is_present = kernel32.IsProcessorFeaturePresent
        return sorted(name for name, number in _FEATURES.items() if is_present(number))

else:
    from .._util import files

    # Most of the kernel's flags say nothing about which code can run.
    _PREFIXES = (
        *("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "aes", "popcnt", "sha"),
        *("asimd", "sve", "atomics", "bf16", "i8mm", "fphp"),
    )

    def features() -> list[str]:
        """List the features that /proc/cpuinfo reports."""
        for line in files.contents("/proc/cpuinfo").decode(errors="replace").splitlines():
            label, _, flags = line.partition(":")
            if label.strip() in ("flags", "Features"):
                return sorted(flag for flag in flags.split() if flag.startswith(_PREFIXES))
        return []
