"""However the bytes of a reply are cut or damaged, they give the right result or an error."""

import contextlib
import gzip
import itertools

import pytest
from hyperframe.frame import DataFrame, GoAwayFrame, PingFrame, SettingsFrame
from hypothesis import given, settings
from hypothesis import strategies as st

from discovery_backends.etcd.calls import Messages
from discovery_backends.transport.body import Body
from discovery_backends.transport.errors import Garbled, TooLong
from discovery_backends.transport.frames import MAX_FRAME, Data, Framing, GoAway
from tests.support.http2 import begin, data, end, prefixed

STREAMS = (1, 3, 5)
LIMIT = 100

cuts = st.lists(st.integers(1, 40), min_size=1, max_size=8)
messages = st.lists(st.binary(max_size=LIMIT), max_size=4)


def pieces(whole, sizes):
    sizes, start = itertools.cycle(sizes), 0
    while start < len(whole):
        yield whole[start : (start := start + next(sizes))]


def with_open_streams():
    framing = Framing()
    for stream in STREAMS:
        framing.h2.send_headers(stream, [(b":method", b"POST")], end_stream=True)
    return framing


@st.composite
def conversations(draw):
    """Each stream's messages, and frames that carry them: mixed, padded, and among others."""
    sent = {stream: draw(messages) for stream in STREAMS}
    queues = [[PingFrame(0, b"12345678").serialize()], [GoAwayFrame(0, STREAMS[-1]).serialize()]]
    for stream, each in sent.items():
        padding = draw(st.integers(0, 9))
        flags = ["PADDED"] * bool(padding)
        parts = pieces(b"".join(map(prefixed, each)), draw(cuts))
        body = [DataFrame(stream, p, pad_length=padding, flags=flags).serialize() for p in parts]
        queues.append([begin(stream), *body, end(stream)])
    order = draw(st.permutations([n for n, queue in enumerate(queues) for _ in queue]))
    return sent, SettingsFrame().serialize() + b"".join(queues[n].pop(0) for n in order)


def hear(wire, sizes):
    framing, others = with_open_streams(), []
    readers = {stream: Messages(LIMIT) for stream in STREAMS}
    heard = {stream: [] for stream in STREAMS}
    for piece in pieces(wire, sizes):
        for event in framing.receive(piece):
            if isinstance(event, Data) and event.stream_id in readers:
                readers[event.stream_id].unread += event.data
                heard[event.stream_id] += iter(readers[event.stream_id].take, None)
            else:
                others.append(event)
    return heard, others


@settings(max_examples=60)
@given(conversations(), cuts)
def test_every_message_reaches_its_stream_whole_and_in_order(conversation, sizes):
    sent, wire = conversation
    heard, others = hear(wire, sizes)
    assert heard == sent
    assert others.count(GoAway(STREAMS[-1])) == 1
    assert sum(type(event).__name__ == "StreamEnded" for event in others) == len(STREAMS)


@settings(max_examples=150)
@given(conversations(), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4), cuts)
def test_damage_is_an_error_of_ours_and_never_an_overlong_message(conversation, damage, sizes):
    wire = bytearray(conversation[1])
    for place, byte in damage:
        wire[place % len(wire)] = byte
    with contextlib.suppress(Garbled, TooLong):
        heard, _ = hear(bytes(wire), sizes)
        assert all(len(message) <= LIMIT for each in heard.values() for message in each)


@given(st.integers(MAX_FRAME + 1, 2**24 - 1), st.integers(0, 255))
def test_an_overlong_frame_is_refused_by_its_header(length, kind):
    with pytest.raises(Garbled):
        hear(length.to_bytes(3, "big") + bytes([kind, 0, 0, 0, 0, 1]), [9])


@given(st.integers(LIMIT + 1, 2**32 - 1), cuts)
def test_an_overlong_message_is_refused_by_its_prefix(length, sizes):
    with pytest.raises(TooLong):
        hear(
            SettingsFrame().serialize() + begin(1) + data(1, b"\0" + length.to_bytes(4, "big")),
            sizes,
        )


@given(st.binary(max_size=30), st.integers(0, 20), st.booleans(), cuts)
def test_a_body_is_whole_or_refused_at_its_limit(unit, times, is_gzip, sizes):
    content, body = unit * times, Body(3 * LIMIT, is_gzip=is_gzip)
    fits = len(content) <= 3 * LIMIT
    with contextlib.nullcontext() if fits else pytest.raises(TooLong):
        for piece in pieces(gzip.compress(content) if is_gzip else content, sizes):
            body.append(piece)
        assert body.finish() == content
    assert body.size <= 3 * LIMIT
