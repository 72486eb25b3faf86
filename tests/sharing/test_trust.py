"""Who may talk to whom, and what either end does with nonsense."""

import contextlib
import hashlib
import os
import pickle
import random
import socket
import stat
import threading
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies

import discovery
from discovery import AccessDenied, relay
from discovery._sharing import RelayAddress, address
from discovery._sharing.protocol import (
    MAX_REQUEST,
    REQUESTS,
    AskTime,
    FrameReader,
    Hello,
    Identity,
    Inspect,
    ProtocolError,
    Subject,
    Subscribe,
    Terms,
    frame,
)
from tests.support.sharing import dial, goes
from tests.support.waiting import Recorder, eventually


def sized(body):
    return len(body).to_bytes(4, "big") + body


def socket_of(url, folder, **options):
    return RelayAddress.of(discovery.Client(url, share=folder, **options).backend).socket()


def test_the_directory_and_all_in_it_are_private(etcd, connect, host, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(host.folder))
    host.folder /= f"discovery-{os.geteuid()}"
    goes(connect(f"{etcd.url}?share=true").watch_prefix("k"), "shared")
    modes = {p.suffix: stat.S_IMODE(p.stat().st_mode) for p in host.folder.iterdir()}
    assert modes == dict.fromkeys(["", ".lock", ".log", ".sock"], 0o600)
    assert stat.S_IMODE(host.folder.stat().st_mode) == 0o700
    assert [found.pid for found in relay.statuses()] == host.started


@pytest.mark.parametrize("flaw", ["can write", "another user"])
def test_a_directory_that_is_not_private_is_not_used(etcd, share, host, flaw, monkeypatch, caplog):
    if flaw == "can write":
        host.folder.chmod(0o770)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    goes(share(etcd).watch_prefix("k"), "direct")
    eventually(lambda: flaw in caplog.text)
    assert list(host.folder.iterdir()) == []
    with pytest.raises(AccessDenied, match=flaw):
        relay.statuses(host.folder)


def test_a_worker_does_not_trust_another_users_socket(etcd, share, monkeypatch, caplog):
    share(etcd).watch_prefix("k").wait_ready()
    monkeypatch.setattr(address, "check_private", lambda folder: None)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    goes(share(etcd).watch_prefix("k"), "direct")
    eventually(lambda: f"belongs to the user {os.getuid()}" in caplog.text)


def test_a_relay_does_not_serve_another_user(etcd, host, monkeypatch, caplog):
    server = discovery._client.open_relay(etcd.url, {"share": host.folder}, None)
    with contextlib.ExitStack() as stack, dial(host) as sock:
        stack.callback(server._close)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        server._turn()
        assert sock.recv(1) == b"" and "refusing a connection" in caplog.text


def test_what_decides_what_is_seen_decides_the_relay(host, monkeypatch, tmp_path):
    urls = [
        *("etcd://a", "etcd://b", "etcd://a,b", "etcd+https://a", "etcd://a?root=/other"),
        *("etcd://u:1@a", "etcd://u:2@a", "etcd://v:1@a", "etcd://a?ca_file=/ca"),
        *("etcd://a?cert_file=/1&key_file=/k", "etcd://a?cert_file=/2&key_file=/k"),
        *("consul://a", "consul://a?token=1", "consul://a?token=2", "consul://a?token_file=t"),
        *("consul://a?dc=x", "consul://a?ns=x", "consul://a?partition=x"),
        *("consul+https://a", "consul+https://a?verify=false", "consul://a?server_name=x"),
    ]
    names = [socket_of(url, host.folder) for url in urls]
    same = socket_of("etcd://b,a?ttl=1&max_entries=5", host.folder, cache_dir=tmp_path)
    assert same == names[2] and socket_of("consul://a", host.folder, token="1") in names
    assert socket_of("etcd://u:1@a", host.folder / "other").name != names[5].name  # a new salt
    monkeypatch.chdir(tmp_path)
    names.append(socket_of("consul://a?token_file=t", host.folder))
    for variable, url in [
        ("ETCDCTL_USER", "etcd://a"),
        ("CONSUL_HTTP_TOKEN", "consul://a"),
        ("CONSUL_HTTP_AUTH", "consul://a"),
    ]:
        monkeypatch.setenv(variable, "w:3")
        names.append(socket_of(url, host.folder))
    assert len(set(names)) == len(names)


def test_another_token_under_the_same_path_is_not_served(
    consul, share, tmp_path, monkeypatch, caplog
):
    """As in two containers with one volume for the relay."""
    (token := tmp_path / "token").write_text("first")
    goes(share(consul, token_file=token).watch_prefix("k"), "shared")
    token.write_text("rotated")
    goes(share(consul, token_file=token).watch_prefix("k"), "shared")
    monkeypatch.setattr(
        Path, "read_bytes", lambda p, read=Path.read_bytes: b"x" if p == token else read(p)
    )
    goes(share(consul, token_file=token).watch_prefix("k"), "direct")
    eventually(lambda: "other credentials" in caplog.text)


def test_loopback_in_another_network_namespace_is_another_registry(host, monkeypatch):
    urls = ["consul://127.0.0.1", "consul://localhost", "etcd://[::1]", "etcd://10.0.0.1"]
    here = [socket_of(url, host.folder) for url in urls]
    monkeypatch.setattr(address, "_network_namespace", lambda: 1)
    assert [socket_of(url, host.folder) in here for url in urls] == [False, False, False, True]


def test_garbage_ends_only_its_own_connection(real, share, host, name):
    recorder = Recorder(watcher := share(real).watch_prefix(name))
    with dial(host) as silent:
        for garbage in [
            b"GET / HTTP/1.1\r\n\r\n",
            (MAX_REQUEST + 1).to_bytes(4, "big"),
            sized(b""),
            sized(pickle.dumps(Inspect)),
            sized(b"\x91" * 100_000),
            sized(random.Random(0).randbytes(1000)),
            frame(AskTime(0)),
            frame(Subscribe(1, Subject("prefix", b"k"), 0)),
        ]:
            with dial(host) as sock, contextlib.suppress(ConnectionError):
                sock.sendall(garbage)
                assert sock.recv(1) == b"", garbage[:20]
        with dial(host) as sock:
            terms = Terms(-1.0, 1.0, 1, 1, 1, 1)
            sock.sendall(frame(Hello(1, terms, Identity([], []), hashlib.sha256().digest())))
            assert b"ttl must be" in sock.recv(1000) and sock.recv(1) == b""
        assert silent.recv(1) == b""
    real.put(name, b"1")
    recorder.heard([({name: b"1"}, {}, {})])
    assert watcher.status.shared and len(host.started) == 1 and "Traceback" not in host.log


@pytest.mark.parametrize("reply", [b"\xff" * 8, sized(b"nonsense"), frame(Inspect())])
def test_a_worker_that_gets_garbage_goes_direct(etcd, share, host, keep, reply):
    listening = keep(socket.socket(socket.AF_UNIX))
    listening.bind(str(socket_of(etcd.url, host.folder)))
    listening.listen()

    def answer():
        with listening.accept()[0] as sock:
            sock.recv(1000)
            sock.sendall(reply)

    (thread := threading.Thread(target=answer)).start()
    goes(share(etcd).watch_prefix("k"), "direct")
    eventually(lambda: not thread.is_alive())


@hypothesis.given(strategies.lists(strategies.floats(allow_nan=False)), strategies.randoms())
def test_frames_come_through_however_they_are_cut(numbers, random):
    messages = [AskTime(number) for number in numbers]
    data, reader, received = b"".join(map(frame, messages)), FrameReader(REQUESTS, 100), []
    while data:
        size = random.randint(1, 30)
        received += reader.read(data[:size])
        data = data[size:]
    assert received == messages


@hypothesis.given(strategies.binary())
def test_any_body_is_a_message_or_a_protocol_error(body):
    with contextlib.suppress(ProtocolError):
        assert len(list(FrameReader(REQUESTS, MAX_REQUEST).read(sized(body)))) == 1
