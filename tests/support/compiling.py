"""Real libraries from a few lines of C."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from .machine import WINDOWS, WINE, need

CACHE_VARIABLE = "COMPILED_TEST_LIBRARIES"  # a folder that all the processes of one run share

_PRELUDE = "".join(
    f"#include <{name}.h>\n" for name in ("signal", "stdio", "stdlib", "string", "unistd")
)
if WINDOWS:  # windows.h would take a second each time
    _PRELUDE += "void Sleep(int), ExitProcess(int), *LoadLibraryExA(char *, void *, int);\n"
    _PRELUDE += "#define nap(ms) Sleep(ms)\n"
else:
    _PRELUDE += "#include <fcntl.h>\n#include <sys/file.h>\n#define nap(ms) usleep(1000 * (ms))\n"


def on_load(statements):
    return f"__attribute__((constructor)) static void on_load(void) {{ {statements} }}\n"


def on_exit(statements):
    return f"__attribute__((destructor)) static void unload(void) {{ {statements} }}\n"


ANSWER = "int answer(void) { return 42; }\n"
SEGFAULT = "*(volatile int *)0 = 1;"
HANG = "for (;;) nap(100);"
PART = "int part(void) { return 1; }"
USES_PART = "int part(void);" + on_load("part();")
NULL_SLOT = "int *slot(void) { return 0; }"
USES_SLOT = "static int x; int *slot(void) { return &x; }" + on_load("*slot() = 1;")
# As a JVM's threads do, also while Python ends.
FAULTS_ON_PURPOSE = """
    #include <pthread.h>
    #include <setjmp.h>
    static __thread sigjmp_buf back;
    static void on_fault(int number) { siglongjmp(back, 1); }
    static void *work(void *unused) { for (;;) { if (!sigsetjmp(back, 1)) *(volatile int *)0 = 1; nap(1); } }
    void start(void) { pthread_t thread; signal(SIGSEGV, on_fault); pthread_create(&thread, 0, work, 0); }
    __attribute__((destructor)) static void linger(void) { nap(50); }
"""


def file_name(stem, number=1):
    return f"{stem}64_{number}.dll" if WINDOWS else f"lib{stem}.so.{number}"


def c_string(path):
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def leave_mark(path):
    """C that adds a byte to a file, so that a test can count how often it ran."""
    return f'{{ FILE *f = fopen({c_string(path)}, "ab"); fputc(120, f); fclose(f); }}'


def marks(path):
    return path.stat().st_size if path.exists() else 0


def needs_variable(name):
    """C that aborts without a variable. MinGW's `getenv` has only a copy from the start."""
    if WINDOWS:
        return f'if (!GetEnvironmentVariableA("{name}", 0, 0)) abort();'
    return f'if (!getenv("{name}")) abort();'


def keeps_pid_file(path):
    """C that makes a file as it loads, aborts if the file is there already, and removes it."""
    name = c_string(path)
    start = f'if (!access({name}, 0)) abort(); fclose(fopen({name}, "w"));'
    return on_load(start) + on_exit(f"remove({name});")


def takes_lock(copies, otherwise):
    file = c_string(copies.root / "lock")
    return on_load(
        f"if (flock(open({file}, O_CREAT | O_RDWR, 0600), LOCK_EX | LOCK_NB)) {{ {otherwise} }}"
    )


def build(path, source="", *links, flags=(), soname=None, exports=ANSWER, language="c"):
    """Compile a library that exports `answer`, linked against the libraries `links`.

    Its soname is its file's name, unless `soname` gives another, or is "" for none.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    text, options = _PRELUDE + source + exports, []
    if not WINDOWS:
        options += ["-fPIC", "-Wl,--no-as-needed"]
        if soname != "":
            options.append(f"-Wl,-soname,{soname or path.name}")

    kept = _place_in_cache([path.name, text, language, options], links, flags)
    # Only the linker replaces a file, since that one may be loaded.
    if kept and kept.exists() and not os.path.lexists(path):
        shutil.copy(kept, path)
        return path

    code = path.with_name("source.txt")
    code.write_text(text)
    arguments = ["-shared", "-w", f"-x{language}", code, "-xnone", "-o", path, *options]
    compile_c([*arguments, *links, *flags], "g++" if language == "c++" else "gcc")
    code.unlink()
    if kept:
        with suppress(FileExistsError):  # on Windows, if another process was quicker
            os.rename(shutil.copy(path, f"{kept}.{os.urandom(8).hex()}"), kept)
    return path


def _place_in_cache(recipe, links, flags):
    """Where this run keeps the library of a recipe. None if other files may go into it."""
    folder = os.environ.get(CACHE_VARIABLE)
    if not folder or any(os.sep in str(flag) or "/" in str(flag) for flag in flags):
        return None
    digest = hashlib.sha256(ascii([recipe, flags]).encode())
    for link in map(Path, links):
        contents = link.read_bytes()
        # The linker records the path of a library that does not name itself.
        names_itself = b"\0%s\0" % os.fsencode(link.name) in contents
        digest.update(os.fsencode(link.name if names_itself else link) + contents)
    return Path(folder, digest.hexdigest())


def extension(folder, name, source="", *links, on_init="", on_exec="", has_soname=False):
    """Compile an extension module. The few declarations stand in for Python.h, which is slow."""
    source += f"""
        static int run(void *module) {{ {on_exec}; return 0; }}
        static void *slots[4] = {{(void *)2, run}}, *definition[13] = {{[5] = "{name}", [9] = slots}};
        void *PyModuleDef_Init(void *);
        void *PyInit_{name}(void) {{ {on_init}; return PyModuleDef_Init(definition); }}
    """
    if WINDOWS:
        links += (Path(sys.base_prefix, f"python3{sys.version_info.minor}.dll"),)
    path = folder / f"{name}{EXTENSION_SUFFIXES[0]}"
    return build(path, source, *links, flags=runpath("$ORIGIN"), soname=None if has_soname else "")


def native_package(site, name, source="", *links, **options):
    """Make a package that imports its extension module `_core`, and return that module's file."""
    core = extension(site / name, "_core", source, *links, **options)
    (site / name / "__init__.py").write_text("from . import _core\n")
    return core


def truncate(path):
    os.truncate(path, path.stat().st_size // 8 if WINDOWS else 5000)
    return path


def compile_c(arguments, compiler="gcc"):
    if WINE:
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
