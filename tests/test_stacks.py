"""faulthandler's output is read in each form that a supported Python prints."""

import pytest

from safeload.tracing.stacks import PythonFrame, read_dump

OWN = '  File "app.py", line 2 in work\n'
OTHER = 'Thread 0x00007f044ed34780 (most recent call first):\n  File "pool.py", line 9 in wait\n\n'
# Python 3.14 added the C stack, and the name of each thread.
C_STACK = """
Current thread's C stack trace (most recent call first):
  Binary file "/usr/bin/python3.14", at _Py_DumpStack+0x4a [0x55910ab084eb]
"""


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["", C_STACK], ids=["3.10", "3.14"])
@pytest.mark.parametrize(
    "heading",
    ["Stack", f"{OTHER}Current thread 0x00007f8b1f8d3780 [python]"],
    ids=["one thread", "all threads"],
)
def test_a_dump_gives_the_frames_of_the_thread_that_crashed(heading, ending):
    dump = f"Fatal Python error: Aborted\n\n{heading} (most recent call first):\n{OWN}{ending}"
    fault, stack = read_dump(dump)
    assert (fault, stack.python) == ("Aborted", [PythonFrame("app.py", 2, "work")])
