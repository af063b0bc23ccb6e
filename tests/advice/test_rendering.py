"""How a problem is laid out."""

import os

from safeload.advice.rendering import Renderer
from safeload.base.problems import Command, Problem, either, fix

SITE = os.path.abspath("/env/site-packages")
FILE = os.path.join(SITE, "libfast.so")
COMMAND = Command(f"install --from {SITE} " + "--flag " * 20 + "fast==1.0")
NAMES = [f"lib{number}.so" for number in range(30)]
PROBLEM = Problem(
    "damaged",
    "error",
    (FILE,),
    "fast 1.0 has a damaged file",
    (f"{FILE} is empty", f"It needs {', '.join(NAMES[:-1])} and {NAMES[-1]}"),
    either(fix(COMMAND), fix("call this first", Command("f()"))),
)


def test_a_terminal_gets_wrapped_prose_short_lists_and_whole_commands():
    assert list(Renderer(50, (SITE,), True).problem(PROBLEM, "error: ")) == [
        "error: fast 1.0 has a damaged file",
        "  libfast.so is empty",
        "  It needs lib0.so, lib1.so, lib2.so, lib3.so,",
        "      lib4.so and 25 more",
        f"  Fix: {COMMAND}",
        "  Or: call this first:",
        "      f()",
    ]


def test_a_fix_keeps_its_whole_list():
    advice = fix(f"install {', '.join(NAMES[:-1])} and {NAMES[-1]}")
    assert list(Renderer(None, (SITE,), True).details((), [advice])) == [f"  Fix: {advice}"]


def test_an_exception_and_json_get_everything():
    conflict = PROBLEM.to_conflict()
    for text in ("\n".join(Renderer().problem(PROBLEM, "")), conflict.message):
        assert all(name in text for name in (FILE, *NAMES))
    assert conflict.remedy == f"{COMMAND}\nOr: call this first:\nf()"


def test_a_note_keeps_only_a_fix_that_was_tried():
    tried = fix("import a before b")._replace(is_tried=True)
    assert PROBLEM._replace(fixes=(*PROBLEM.fixes, tried)).as_note().fixes == (tried,)
