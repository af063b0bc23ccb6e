"""Files that pass for installed packages, and damaged files."""

import os
import random
from pathlib import Path

from .compiling import build, file_name
from .machine import LIB


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(path.name)
    path.chmod(0o755)
    return path


def wheel(site, name, version, *files):
    """Record `files` as installed in `site` by a wheel."""
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    rows = [
        f"{Path(os.path.relpath(file, site)).as_posix()},,{file.stat().st_size}\n" for file in files
    ]
    (info / "RECORD").write_text("".join(rows))


def stand_in(folder, name, number, source="", *links, **options):
    """A library that passes for one of NVIDIA's."""
    prefix = {"cudart": "cuda", "nvblas": "dgemm"}.get(name, name.replace("-", "_"))
    source += f"int {prefix}StandIn(void) {{ return 0; }}\n"
    return build(folder / file_name(name, number), source, *links, **options)


def reports(name, *version):
    """C for NVIDIA's usual version call."""
    numbers = ", ".join(map(str, version))
    return f"int {name}GetProperty(int i, int *v) {{ *v = (int[]){{{numbers}}}[i]; return 0; }}\n"


def install(site, name, cuda, version, number=None, source="", *links):
    folder = site / "nvidia" / ("cu13" if cuda == 13 else name.lower()) / LIB
    path = stand_in(folder, name, number or cuda, source, *links)
    wheel(site, f"nvidia-{name.lower()}" + ("" if cuda == 13 else f"-cu{cuda}"), version, path)
    return path


def mutations(data, count, interesting=None):
    """Seeded damage: a cut, or a few runs of extreme or random bytes."""
    chance = random.Random(2026)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(chance.randint(1, 4)):
            at = chance.choice(interesting or range(len(data)))
            size = chance.choice([1, 1, 2, 4, 8])
            fill = chance.choice(
                [b"\0" * size, b"\xff" * size, b"\x7f" * size, chance.randbytes(size)]
            )
            mutant[at : at + size] = fill
        yield bytes(mutant[: chance.randrange(len(data))] if chance.random() < 0.1 else mutant)
