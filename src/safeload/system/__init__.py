"""The contract with the operating system.

`linux/` and `windows/` each implement the seven modules below. `from ..system import loader` gives
the one for this system. The code is type-checked for both systems, so a missing function is caught.

native: calls into the system loader. Both the host and the child use it.

- `open_library(name, flags)` returns a handle, or raises `LoaderError`. `close_library` undoes it.
- `open_flags` returns the flags for safeload's own loads. `flags_for` returns the flags that an
  import, ctypes or cffi would use. `has_global_flag` tests either.
- `is_already_loaded(name, flags)` is True if the load would only return an already loaded library.
- `pin` prevents a library from being unloaded. `as_cdll` wraps a handle for ctypes.
- `change_counts()` changes when a library is loaded, unloaded or made global.
- `library_names()` lists the loaded libraries. `NewLibraries` lists those that one open has added.
- `KeepFloatMode` undoes a library's change to the thread's floating-point mode.
- `cpp_runtimes` tells apart the copies of the C++ runtime that share their variables.
- Also `add_alias`, `has_global_symbol`, `thread_stack_size` and `main_stack_size`.

loader: a model of the system loader, which predicts a load without making it.

- Names: `parse_name`, `is_file_name`, `pattern`, `name_key`, `is_virtual` and `is_runtime`.
- Folders: `library_path`, `system_folders`, `own_folders`, `is_system`, `may_be_cached_as_absent`,
  `with_variants` and `expand_tokens`.
- `resolve_all(name, dependents, is_late)` yields the files that the loader could open for `name`,
  in search order. `dependents[0]` needs `name`, `dependents[1]` needs `dependents[0]`, and so on.
  `is_late` means that the library opens the dependency at run time. `resolve` and
  `resolve_bare_name` return only the first file.
- `child_settings` returns what makes the child's loader search as the host's does.
  `variables_at_start` returns the environment before Python changed it.
  `VARIABLE_PREFIXES` covers the variables that the loader reads.
- For messages: `HAS_SCOPES`, `HOW_TO_ADD_A_FOLDER`, `how_to_add` and `glibc_version`.

refusals: turns the system loader's errors into causes.

- `interpret(error, path, bindings, missing)` reads the error from opening `path`. `bindings` are
  the load's (dependent, provider) pairs. `missing` are the (dependent, name) pairs for which no
  file was found. It raises OSError if the machine is short of a resource.
- `predict(bindings)` finds, from the files alone, an error that the loader might let through.

process: the host's handle on a child. A child never outlives the host.

- `Process` has `start`, `send`, `receive`, `ending`, `is_reachable` and `close`. None of them
  blocks without a time limit. The caller must call `close`, even if `start` fails. If `close` is
  interrupted, a second call completes the work.
- An `Ending` is (signal, exit code). `is_crash`, `is_illegal_instruction`, `was_killed`,
  `was_stopped` and `describe` interpret one.
- Also `direct_interpreter` and `exec_program`.

machine: what the machine is, and what it has to spare.

- `processor_features`, `kernel_version`, `memory_limits` and `oom_kill_count` describe it.
- `processor_times(pid)` says how long each thread has run, and has waited for a processor.
- `has_room_for_tasks(count)` is False if a limit forbids that many more threads.

child: what a child does to its own process.

- `become_child` makes the child die with the host, and returns the descriptors for requests and
  replies. `await_request` waits for the next request.
- `set_limits` applies the result of the host's `read_limits()`. `set_dll_directories` and
  `variables` cover the other settings.
- `observe()` returns the state that each hazard would change. `SavedState` undoes such changes
  when the host's own libraries make them. `reset_crash_handlers` removes libraries' handlers.
- `descriptor_count`, `file_activity` and `files_in_lock_folders` are compared before and after
  unwatched code runs. A difference suggests that the code has left a descriptor or a file behind.
- `thread_count` counts the process's threads, where a limit may apply to those.
- `exit_normally` exits and runs destructors, and `exit_immediately` exits without them.
  `skip_loaded_destructors` makes a later exit skip those of the libraries loaded so far.

confinement: keeps one thread of a child from affecting anything outside the child. This guards
against accidents. It is no defence against code that tries to escape.

- `confine_thread()` enters the CONFINED mode. It returns True if WATCHED is available too.
  `confine_thread(scratch_folder)` enters the CONFINED_PYTHON mode.
- `release_thread()` returns to FREE. It is None on a system where confinement is permanent.
- `watch_thread()` enters the WATCHED mode.

Beside these, `binary`, `elf` and `pe` read library files on any system, and `headers` picks this
system's format and caches the results.

The child imports `native`, `child` and `confinement`. To keep its start fast, their Linux versions
must not import `typing`, `re`, `enum`, `functools` or `collections`.
"""

import sys

# The modes in which a child runs a library's code. A call "reaches outside" the child if it writes
# a file, uses a socket or a lock, or signals or starts a process.
CONFINED = "confined"  # such a call fails, and the code goes on
WATCHED = "watched"  # such a call ends the child before the call takes effect
FREE = "free"
# As CONFINED, but the code may use a scratch folder, and start processes that are confined too.
CONFINED_PYTHON = "confined Python"

EXPLAIN_VARIABLE = "_SAFELOAD_EXPLAIN"  # how `safeload explain` reaches each Python, and each probe

TYPE_CHECKING = False
if not TYPE_CHECKING:

    def __getattr__(name):
        """Import one of this system's modules on first use, since a child needs only three."""
        if name not in __all__:
            raise AttributeError(name)
        module = f"{__name__}.{'windows' if sys.platform == 'win32' else 'linux'}.{name}"
        __import__(module)
        return sys.modules[module]

elif sys.platform == "win32":
    from .windows import child, confinement, loader, machine, native, process, refusals
else:
    from .linux import child, confinement, loader, machine, native, process, refusals

__all__ = ["child", "confinement", "loader", "machine", "native", "process", "refusals"]
