"""The contract with the operating system.

`linux/` and `windows/` each have the six modules below, with the same functions.
`from ..system import loader` gives this system's. Type checking for both systems enforces that.

native: calls into the system loader. Both the host and a child use it.

- `open_library(name, flags)` returns a handle, or raises `LoaderError`. `close_library` undoes it.
- `open_flags` gives the flags for safeload's own loads, and `flags_for` those of an import, ctypes
  or cffi. `has_global_flag` reads them.
- `runs_no_code(name, flags)` says that a load would only return a library that is loaded already.
- `pin` keeps a loaded library for good, and `as_cdll` wraps its handle.
- `change_counts()` changes when a library comes, goes or changes its scope.
- `library_names()` lists the loaded libraries, and `Additions` those that one open has added.
- `KeepFloatMode` undoes a library's change to the thread's floating-point mode.
- `add_alias`, `has_global_symbol`, `thread_stack_size` and `main_stack_size`.

loader: a model of the system loader, which predicts a load without making it.

- Names: `parse_name`, `is_file_name`, `pattern`, `name_key`, `is_virtual` and `is_runtime`.
- Folders: `library_path`, `system_folders`, `own_folders`, `is_system`, `may_be_overlooked`,
  `with_variants` and `expand_tokens`.
- `resolve_all(name, dependents, is_late)` yields the files that the loader would open for
  `dependents[0]`, best first. The other dependents brought that one in. A late dependency is one
  that a library opens while it runs. `resolve` and `resolve_bare_name` give the first file.
- `child_settings` gives a child's loader the host's rules. `variables_at_start` is the environment
  before Python changed it.
- For advice: `HAS_SCOPES`, `HOW_TO_ADD_A_FOLDER`, `how_to_add` and `glibc_version`.

refusals: turns the system loader's errors into causes.

- `interpret(error, path, bindings, missing)` reads the error from opening `path`. `bindings` are
  the load's (dependent, provider) pairs, and `missing` its (dependent, name) pairs that have no
  file. It raises OSError if the machine is at fault, and not the file.
- `predict(bindings)` returns a refusal that this loader cannot be relied on to make.

process: the host's handle on a child, which never outlives the host.

- `Process` has `start`, `send`, `receive`, `ending`, `is_reachable` and `close`. None blocks for
  longer than it is told to. The caller must call `close`, even if `start` fails. If `close` is
  interrupted, a second call completes the work.
- An ending is (signal, exit code). `is_crash`, `is_illegal_instruction`, `was_killed`,
  `was_stopped` and `describe` interpret one.
- `memory_kills`, `processor_features`, `direct_interpreter` and `hand_over`.

child: what a child does to its own process.

- `become_child` ties the child's life to the host's, and returns the channel's descriptors.
- `set_limits` takes on the host's `read_limits()`. `set_dll_directories` and `variables` cover the
  other settings.
- `observe()` returns the state that each hazard would change. `ReplayEffects` undoes the same
  changes by the host's libraries, and `reset_crash_handlers` removes their handlers.
- `descriptor_count`, `file_activity` and `lock_files` hint at what unwatched code has left behind.
- `await_request`, `skip_loaded_destructors`, `exit_normally` and `leave`.

confinement: keeps one thread of a child from reaching outside the child. This guards against
accidents, and is no defence against code that tries to escape.

- `confine_thread()` makes such calls fail. It returns True if the system can also watch a thread.
- `release_thread()` undoes that. It is None where a thread stays confined for good.
- `watch_thread()` makes the first such call end the child, before the call takes effect.

`binary`, `elf`, `pe` and `binaries` read library files on any system.
"""

import sys

# The modes in which a child runs a library's code. A call "reaches outside" the child if it writes
# a file, uses a socket or a lock, or signals or starts a process.
CONFINED = "confined"  # such a call fails, and the code goes on
WATCHED = "watched"  # such a call ends the child before the call takes effect
FREE = "free"

TYPE_CHECKING = False
if not TYPE_CHECKING:

    def __getattr__(name):
        """Import one of this system's modules on first use, since a child needs only three."""
        if name not in ("native", "loader", "refusals", "process", "child", "confinement"):
            raise AttributeError(name)
        module = f"{__name__}.{'windows' if sys.platform == 'win32' else 'linux'}.{name}"
        __import__(module)
        return sys.modules[module]

elif sys.platform == "win32":
    from .windows import child, confinement, loader, native, process, refusals
else:
    from .linux import child, confinement, loader, native, process, refusals

__all__ = ["child", "confinement", "loader", "native", "process", "refusals"]
