"""The host trusts nothing that a child sends, nor that the child is Python at all."""

import shutil
import sys
from functools import reduce

import msgpack
import pytest

import safeload
from safeload.parent import MAX_REPLY, ReplyReader
from safeload.steps import Failed, Reply, pack
from safeload.steps.calling import Result
from safeload.steps.health import Release
from safeload.steps.importing import Imported, NativeLoad
from safeload.steps.opening import Open, Opened
from support import is_loaded, marks, mutations, python, truncate

linux = pytest.mark.linux
TYPES = [Failed, Reply, Result, Release, Imported, Opened, NativeLoad]


def framed(payload):
    return b"\xc6" + len(payload).to_bytes(4, "big") + payload


def test_damaged_replies_give_a_result_or_our_error(no_huge_allocation):
    sound = [Release(version="12.4", cuda=12), Failed(text="no"), Opened(effects=("signals",))]
    outcomes = set()
    for mutant in mutations(b"".join(map(pack, sound)), 5000):
        reader = ReplyReader()
        try:
            reader.feed(mutant)
            while reply := reader.next(TYPES):
                outcomes.add(type(reply))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {Release, Failed, Opened, ValueError}


@pytest.mark.parametrize(
    "data",
    [
        pack(Opened(effects=("",) * 70_000)),
        pack(Opened(effects=reduce(lambda inner, _: (inner,), range(100), "signals"))),
        framed(b"\x91" * 100_000),
        pack(Result(traceback="x" * MAX_REPLY)),
        b"\xc6\x7f\xff\xff\xff" + bytes(MAX_REPLY),
        framed(msgpack.packb(dict.fromkeys(map(str, range(99))))),
        b"j",
        pack(Release(version=12)),
        pack(NativeLoad(call=Open("text", 0))),
        framed(msgpack.packb({"type": "NativeLoad", "call": {"name": b"x"}})),
        framed(msgpack.packb({"type": "Release", "self": 1})),
        framed(msgpack.packb({"type": "Greeting"})),
        framed(msgpack.packb({"type": "Result", "data": msgpack.ExtType(1, b"x")})),
    ],
    ids=str.split(
        "long nested deep large overlong wide junk mistyped mistyped-within incomplete unknown unexpected extension"
    ),
)
def test_reply_past_the_limit_is_refused(data):
    reader = ReplyReader()
    with pytest.raises(ValueError):
        reader.feed(data)
        reader.next(TYPES)


@linux
@pytest.mark.parametrize(
    "script",
    [
        "exit 0",
        "shift $(($# - 2)); echo junk >/proc/self/fd/$1; sleep 99",
        "exec '{python}' -c 'import safeload; safeload.probe(\"{target}\")'",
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
    "reply",
    [
        Reply(),
        Reply(descriptor_count=0, change_counts=(-1, 0xC0000005, 1 << 40)),
        Imported(exception=None, is_absent=True, has_made_files=False),
        Result(data=b""),
        Result(data=b"\xff" * 70000),
        Failed(text=""),
        Failed(text="12.4 \u4e2d \udcff"),
        Opened(effects=()),
        NativeLoad(call=Open(b"/a", 2, "module"), added=(b"/a",) * 500),
    ],
    ids=lambda reply: ascii(vars(reply))[:30],
)
def test_a_reply_arrives_as_it_was_sent_however_the_stream_is_cut(reply):
    reader, data = ReplyReader(), pack(reply) + getattr(reply, "data", b"")
    for start in range(0, len(data), 7):
        assert reader.next(TYPES) is None
        reader.feed(data[start : start + 7])
    received = reader.next(TYPES)
    if isinstance(received, Result):  # whose data stays in the buffer that it arrived in
        received = received._replace(data=bytes(received.data))
    assert (type(received), repr(vars(received))) == (type(reply), repr(vars(reply)))


@linux
def test_a_damaged_extension_of_msgpacks_does_not_matter(copies, tmp_path):
    copy = shutil.copytree(msgpack.__path__[0], tmp_path / "site/msgpack")
    assert [truncate(each) for each in copy.glob("*.so")]
    code = "print(safeload.load(sys.argv[1]).cdll.answer())"
    assert python(code, copies.second, env={"PYTHONPATH": copy.parent}) == "42"


def test_the_childs_encoder_writes_what_msgpack_reads():
    reply = Opened(effects=("signals",), added=(b"/a", b"/b"), descriptor_count=3)
    fields = {
        "type": "Opened",
        "effects": ["signals"],
        "added": [b"/a", b"/b"],
        "descriptor_count": 3,
    }
    assert msgpack.unpackb(msgpack.unpackb(pack(reply))) == fields
