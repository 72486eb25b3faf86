"""A server that answers each HTTP/2 request with the frames that a test gives it."""

import struct

import hpack
from hyperframe.frame import DataFrame, Frame, HeadersFrame, SettingsFrame, WindowUpdateFrame

from testbed.cable import HTTP2_PREFACE, Listener

WINDOW = 2**28


def headers(stream, *fields, last=False):
    flags = ["END_HEADERS", *["END_STREAM"] * last]
    block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*each) for each in fields])
    return HeadersFrame(stream, block, flags=flags).serialize()


def begin(stream):
    return headers(stream, (":status", "200"), ("content-type", "application/grpc"))


def data(stream, payload, last=False):
    return DataFrame(stream, payload, flags=["END_STREAM"] * last).serialize()


def prefixed(message):
    return struct.pack(">BI", 0, len(message)) + message


def end(stream):
    return headers(stream, ("grpc-status", "0"), last=True)


def empty_reply(stream):
    return [begin(stream), data(stream, prefixed(b"")), end(stream)]


class Http2Server(Listener):
    """`answer(stream_id)` gives the bytes to send, in parts, once a request's body has come."""

    def __init__(self, answer=empty_reply):
        super().__init__()
        self.url = f"etcd://{self.address}"
        self.answer = answer
        self.requests = 0

    def serve(self, client):
        with client.makefile("rb") as file:
            file.read(HTTP2_PREFACE)
            client.sendall(
                SettingsFrame(settings={SettingsFrame.INITIAL_WINDOW_SIZE: WINDOW}).serialize()
            )
            client.sendall(WindowUpdateFrame(0, WINDOW).serialize())
            while len(header := file.read(9)) == 9:
                frame, length = Frame.parse_frame_header(memoryview(header))
                file.read(length)
                if isinstance(frame, DataFrame) and "END_STREAM" in frame.flags:
                    self.requests += 1
                    for part in self.answer(frame.stream_id):
                        client.sendall(part)
