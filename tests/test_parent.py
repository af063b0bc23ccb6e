"""The host trusts nothing that a child sends, nor that the child is Python at all."""

import sys
from functools import reduce

import pytest

import safeload
from safeload.parent import MAX_MESSAGE, Replies
from safeload.steps.wire import pack
from support import is_loaded, marks, mutations

linux = pytest.mark.linux


def test_damaged_replies_give_a_result_or_our_error(no_huge_allocation):
    sound = [[None, ["12.4", 12]], [b"it failed", None], [None, None], [None, b"x" * 40]]
    outcomes = set()
    for mutant in mutations(b"".join(map(pack, sound)), 5000):
        replies = Replies()
        try:
            replies.feed(mutant)
            while reply := replies.next():
                outcomes.add(type(reply[0]))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {type(None), str, ValueError}


@pytest.mark.parametrize(
    "data",
    [
        pack([None, [0] * 9]),
        pack(reduce(lambda inner, _: [None, inner], range(100), None)),
        pack([None, bytes(MAX_MESSAGE)]),
        pack([None, b"x"]).replace(b"B\0", b"B\x7f"),
        b"j",
    ],
    ids=["long", "deep", "large", "overlong", "junk"],
)
def test_reply_past_the_limit_is_refused(data):
    replies = Replies()
    with pytest.raises(ValueError):
        replies.feed(data)
        replies.next()


@linux
@pytest.mark.parametrize(
    "script",
    [
        "exit 0",
        "shift $(($# - 2)); echo junk >/proc/self/fd/$1; sleep 99",
        "exec {python} -c 'import safeload; safeload.probe(\"{target}\")'",
    ],
    ids=["exits", "babbles", "is-the-host-again"],
)
def test_a_program_that_is_not_python_gives_no_verdict(copies, tmp_path, monkeypatch, script):
    program = tmp_path / "program"
    body = script.format(python=sys.executable, target=copies.second)
    program.write_text(f"#!/bin/sh\necho >> {tmp_path}/starts\n{body}")
    program.chmod(0o755)
    monkeypatch.setenv("SAFELOAD_PYTHON", str(program))
    with pytest.raises(safeload.ProbeUnavailableError, match="SAFELOAD_PYTHON"):
        copies.load()
    assert (marks(tmp_path / "starts"), is_loaded(copies.second)) == (1, False)


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        False,
        0,
        -1,
        0xC0000005,
        b"",
        b"\xff" * 70000,
        "",
        "12.4 \u4e2d",
        [],
        [None, ["1", 2]],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_value_arrives_as_it_was_sent_however_the_stream_is_cut(value):
    replies, data = Replies(), pack([None, value])
    for start in range(0, len(data), 7):
        assert replies.next() is None
        replies.feed(data[start : start + 7])
    _, received = replies.next()
    assert (received, type(received)) == (value, type(value))
