"""Real libraries from a few lines of C, and real processes to load them in."""

import ctypes
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import safeload

WINDOWS = sys.platform == "win32"
ROOT = Path(__file__).resolve().parent.parent
PACKAGES = (
    ROOT / ".work" / ("packages-windows" if WINDOWS and "WINEPREFIX" in os.environ else "packages")
)

LIB = "bin" if WINDOWS else "lib"

ANSWER = "int answer(void) { return 42; }\n"
SEGFAULT = "*(volatile int *)0 = 1;"
HANG = "for (;;) nap(100);"
_PRELUDE = "".join(
    f"#include <{name}.h>\n" for name in ("signal", "stdio", "stdlib", "string", "unistd")
)
if WINDOWS:  # windows.h would take a second each time
    _PRELUDE += "void Sleep(int), ExitProcess(int), *LoadLibraryExA(char *, void *, int);\n"
    _PRELUDE += "#define nap(ms) Sleep(ms)\n"
else:
    _PRELUDE += "#include <fcntl.h>\n#include <sys/file.h>\n#define nap(ms) usleep(1000 * (ms))\n"


def need(condition, what):
    """Skip for want of something, except in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def package(name):
    """The folder of one of the sets of real packages that scripts/test installs."""
    need((PACKAGES / name).is_dir(), f"the packages {name!r}, which scripts/test installs")
    return PACKAGES / name


def file_name(stem, number=1):
    return f"{stem}64_{number}.dll" if WINDOWS else f"lib{stem}.so.{number}"


def on_load(statements):
    return f"__attribute__((constructor)) static void on_load(void) {{ {statements} }}\n"


PART, USES_PART = "int part(void) { return 1; }", "int part(void);" + on_load("part();")


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(path.name)
    path.chmod(0o755)
    return path


def c_string(path):
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def leave_mark(path):
    """C that adds a byte to a file, so that a test can count how often it ran."""
    return f'{{ FILE *f = fopen({c_string(path)}, "ab"); fputc(120, f); fclose(f); }}'


def marks(path):
    return path.stat().st_size if path.exists() else 0


def build(path, source="", *links, flags=(), soname=None, exports=ANSWER, language="c"):
    """Compile a library that exports `answer`, linked against the libraries `links`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    code = path.with_name("source.txt")
    code.write_text(_PRELUDE + source + exports)
    arguments = ["-shared", "-w", f"-x{language}", code, "-xnone", "-o", path]
    if not WINDOWS:
        arguments += ["-fPIC", f"-Wl,-soname,{soname or path.name}", "-Wl,--no-as-needed"]
    compile_c([*arguments, *links, *flags], "g++" if language == "c++" else "gcc")
    code.unlink()
    return path


def compile_c(arguments, compiler="gcc"):
    if WINDOWS and "WINEPREFIX" in os.environ:
        assert _run_outside_wine([f"x86_64-w64-mingw32-{compiler}", *arguments]) == 0
    else:
        compiler = os.environ.get("CC" if compiler == "gcc" else "CXX", compiler)
        compiler = "cc" if compiler == "gcc" and not shutil.which(compiler) else compiler
        need(shutil.which(compiler), compiler)
        subprocess.run([compiler, *arguments], check=True)


def _run_outside_wine(command):
    kernel32, ntdll = ctypes.WinDLL("kernel32"), ctypes.WinDLL("ntdll")
    kernel32.wine_get_unix_file_name.restype = ctypes.c_char_p
    words = [
        kernel32.wine_get_unix_file_name(str(word)) if isinstance(word, Path) else word.encode()
        for word in command
    ]
    return ntdll["__wine_unix_spawnvp"]((ctypes.c_char_p * (len(words) + 1))(*words), 1)


def runpath(folder):
    return [] if WINDOWS else [f"-Wl,--enable-new-dtags,-rpath,{folder}"]


def preload(path, scope="local"):
    """Load a library behind safeload's back."""
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL if scope == "global" else ctypes.RTLD_LOCAL)


def is_loaded(path):
    """As the system sees it, without asking safeload."""
    if WINDOWS:
        return bool(ctypes.WinDLL("kernel32").GetModuleHandleW(str(path)))
    return os.fsencode(os.path.realpath(path)) in Path("/proc/self/maps").read_bytes()


def statuses(result):
    return [attempt.status for attempt in result.attempts]


def failure(*arguments, **keywords):
    with pytest.raises(safeload.LoadError) as caught:
        safeload.load(*arguments, **keywords)
    return caught.value


_CONSOLE_HOSTS = psutil.Process().children() if WINDOWS else []


def children():
    return [child for child in psutil.Process().children() if child not in _CONSOLE_HOSTS]


def forbid_children(monkeypatch):
    """From here on, whatever needs a child raises ProbeUnavailableError."""
    monkeypatch.setenv("SAFELOAD_PYTHON", os.path.abspath("/no/such/python"))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return not process.is_running() or (
            not WINDOWS and process.status() == psutil.STATUS_ZOMBIE
        )
    except psutil.NoSuchProcess:
        return True


def _environment(changes):
    return os.environ | {"PYTHONUTF8": "1"} | {key: str(value) for key, value in changes.items()}


def command(*arguments, env=None, cwd=None, program=(sys.executable,)):
    return subprocess.run(
        [*map(str, program), *map(str, arguments)],
        env=_environment(env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=170,
        check=False,
    )


def python(code, *arguments, **options):
    """What a new host prints. For tests that decide how the host starts."""
    done = command(
        "-c", "import os, sys, safeload\n" + textwrap.dedent(code), *arguments, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def cli(*arguments, **options):
    return command("-m", "safeload", *arguments, **options)


def start_host(code, *arguments, env=None):
    """A process that runs `code`, and then waits for its stdin to close."""
    code = f"import ctypes, os, sys\n{textwrap.dedent(code)}\nprint(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    words = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(words, env=_environment(env or {}), **pipes)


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


def wheel(site, name, version, *files):
    """Record `files` as installed in `site` by a wheel."""
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    rows = [f"{file.relative_to(site).as_posix()},,{file.stat().st_size}\n" for file in files]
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
