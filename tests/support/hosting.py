"""Libraries in the test's own process, loaded through safeload or behind its back."""

import ctypes
import os
from pathlib import Path

import pytest

import safeload

from .compiling import SEGFAULT, build, file_name, native_package, on_load
from .machine import WINDOWS

CLAIMS = "void claim(void);" + on_load("claim();")


def preload(path, scope="local"):
    """Load a library behind safeload's back."""
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL if scope == "global" else ctypes.RTLD_LOCAL)


def forbid_call(folder, name, first_argument=None):
    """Have the kernel refuse a system call, or one use of it, to this thread and to what it starts."""
    comparison = "BPF_JGE, 0" if first_argument is None else f"BPF_JEQ, {first_argument}"
    source = f"""
        #include <errno.h>
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sched.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        int forbid(void) {{
            struct sock_filter code[] = {{
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_{name}, 0, 3),
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16), BPF_JUMP(BPF_JMP | {comparison}, 0, 1),
                BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EINVAL), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)}};
            return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){{6, code}});
        }}
    """
    library = build(folder / file_name(f"no{name}"), source, flags=["-D_GNU_SOURCE"])
    assert preload(library).forbid() == 0


def is_loaded(path):
    """As the system sees it, without asking safeload."""
    if WINDOWS:
        return bool(ctypes.WinDLL("kernel32").GetModuleHandleW(str(path)))
    return os.fsencode(os.path.realpath(path)) in Path("/proc/self/maps").read_bytes()


def statuses(result):
    return [attempt.status for attempt in result.attempts]


def records(caplog):
    """The level and the facts of each record that is about a verdict."""
    return [(each.levelname, each.safeload) for each in caplog.records if hasattr(each, "safeload")]


def kinds(found):
    return [(conflict.kind, conflict.severity) for conflict in found]


def found(target, **keywords):
    return [Path(candidate.path) for candidate in safeload.find(target, **keywords)]


def failure(*arguments, **keywords):
    with pytest.raises(safeload.LoadError) as caught:
        safeload.load(*arguments, **keywords)
    return caught.value


class Copies:
    """Two copies of one library. `first` is searched first, and `second` is sound."""

    def __init__(self, root):
        self.root = root
        self.search = [root / "first", root / "second"]
        self.first = root / "first" / file_name("widget")
        self.second = build(root / "second" / file_name("widget"))

    def build(self, source="", *links, **options):
        return build(self.first, source, *links, **options)

    def other(self, folder, stem, source="", *links, **options):
        return build(self.root / folder / file_name(stem), source, *links, **options)

    def load(self, **keywords):
        return safeload.load("widget", search=self.search, **keywords)

    def falls_through(self, *allowed, **keywords):
        """The attempt on the first copy, which must have been passed over for the second."""
        library = self.load(**keywords)
        assert library.path == str(self.second)
        assert library.cdll.answer() == 42
        assert not is_loaded(self.first)
        assert library.attempts[0].status in allowed, library.attempts[0]
        return library.attempts[0]

    def takes_first(self, **keywords):
        library = self.load(**keywords)
        assert (library.path, statuses(library)) == (str(self.first), ["ok"]), library.attempts
        assert library.cdll.answer() == 42
        return library


def crowd(copies):
    for number in range(3):
        preload(copies.other("host", f"bystander{number}{len(safeload.loaded())}"))


def rivals(copies, fate=SEGFAULT):
    """Preload a library among others, and build one that cannot live beside it."""
    registry = copies.other(
        "host", "registry", f"static int n; void claim(void) {{ if (n++) {fate} }}"
    )
    rival = copies.other("host", "rival", CLAIMS, registry)
    crowd(copies)
    preload(registry), preload(rival)
    crowd(copies)
    return rival, copies.build(CLAIMS, registry)


def rival_packages(site, when="on_load"):
    """Make the packages `early` and `late`. Whichever is imported second aborts, `when` it claims."""
    source = "static int n; void claim(void) { if (n++) abort(); }"
    options = {} if when == "on_load" else {when: "claim()"}
    cores = []
    for name in ("early", "late"):
        registry = build(site / name / file_name("registry"), source)  # the first copy serves both
        code = "void claim(void);" if options else CLAIMS
        cores.append(native_package(site, name, code, registry, **options))
    return cores
