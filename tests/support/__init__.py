"""What the tests share: real libraries, and real processes to load them in."""

from .compiling import (
    HANG,
    NULL_SLOT,
    PART,
    SEGFAULT,
    USES_PART,
    USES_SLOT,
    build,
    c_string,
    compile_c,
    extension,
    file_name,
    leave_mark,
    marks,
    native_package,
    needs_variable,
    on_exit,
    on_load,
    runpath,
    takes_lock,
    truncate,
)
from .files import install, mutations, native_wheel, reports, stand_in, touch, wheel
from .hosting import (
    CLAIMS,
    Copies,
    crowd,
    failure,
    found,
    is_loaded,
    kinds,
    preload,
    records,
    rival_packages,
    rivals,
    statuses,
)
from .machine import LIB, PACKAGES, ROOT, WINDOWS, need, package
from .processes import (
    as_json,
    children,
    cli,
    command,
    conflicts_of,
    forbid_children,
    is_gone,
    python,
    script,
    start_host,
    system_libraries,
    wait_until,
)
