"""Files that pass for installed packages, and damaged files."""

import base64
import csv
import hashlib
import os
import random
from pathlib import Path

from .compiling import build, file_name, native_package
from .machine import LIB


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(path.name)
    path.chmod(0o755)
    return path


def wheel(site, name, version, *files, requires=()):
    """Record `files`, and all the files in those that are folders, as installed by a wheel."""
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    lines = [f"Name: {name}", f"Version: {version}", *[f"Requires-Dist: {r}" for r in requires]]
    (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines, ""]))
    with (info / "RECORD").open("w", newline="", encoding="utf-8") as record:
        for file in [each for top in files for each in [top, *top.rglob("*")] if each.is_file()]:
            data = file.read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            relative = Path(os.path.relpath(file, site)).as_posix()
            csv.writer(record).writerow([relative, f"sha256={digest}", len(data)])
    return info


def native_wheel(site, name, source="", *links, version="1.0", requires=(), **options):
    """Install a package that imports its extension module, and return that module's file."""
    core = native_package(site, name, source, *links, **options)
    wheel(site, name, version, site / name, requires=requires)
    return core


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
