"""A secret does not go out in clear, and nobody's text goes raw into a log."""

import logging

import pytest

from discovery import Check, Client, Instance, Unavailable
from discovery import RegistrationState as Is
from testbed.meddlers import ConsulMeddler
from tests.support.commands import run
from tests.support.waiting import becomes, eventually

FORGED = "x\nCRITICAL forged \x1b[2J\r\u202e"


def test_the_token_is_not_sent_in_clear_when_tls_is_asked_for(consul, keep, connect, monkeypatch):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.serve = lambda client: proxy.requests.append(client.recv(65536))
    monkeypatch.setenv("CONSUL_HTTP_SSL", "true")
    monkeypatch.setenv("CONSUL_HTTP_ADDR", f"http://{proxy.address}")
    with pytest.raises(Unavailable):
        connect("consul://", token="s3cret").put("k", b"")
    (sent,) = eventually(lambda: proxy.requests)
    assert sent.startswith(b"\x16\x03") and b"s3cret" not in sent  # a TLS handshake


@pytest.mark.parametrize(
    ("url", "variables", "endpoints"),
    [
        ("consul://", {"SSL": "1", "ADDR": "HTTP://a"}, "https a:443"),
        ("consul://", {"SSL": "true", "ADDR": "http://a:1, http://b:2"}, "https a:1 https b:2"),
        ("consul://http://a:1", {"SSL": "True"}, "https a:1"),
        ("consul://?ca_file=/ca.pem", {"ADDR": "http://a:1"}, "https a:1"),
        ("consul://https://a:1,b:2", {}, "https a:1 https b:2"),
        ("etcd://u:p@a:1,HTTPS://b:2", {}, "https a:1 https b:2"),
        ("etcd://a:1,etcd+https://b:2", {}, "https a:1 https b:2"),
        ("consul+http://a:1", {"SSL": "true"}, "http a:1"),
        ("consul://", {"SSL": "false", "ADDR": "https://a:1"}, "https a:1"),
        ("consul://", {"SSL": "true", "ADDR": "unix:///run/c"}, "unix /run/c"),
    ],
)
def test_a_request_for_tls_holds_for_every_endpoint(url, variables, endpoints, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"CONSUL_HTTP_{name}", value)
    assert " ".join(f"{e.transport} {e}" for e in Client(url).backend.endpoints) == endpoints


def test_text_from_outside_is_escaped_in_the_log_and_in_errors(real, connect, name, caplog):
    def fail():
        raise OSError(FORGED)

    caplog.set_level(logging.DEBUG, "discovery")
    client = connect(real)
    client.register(Instance(name, "h", 80, id="a")).wait_ready()
    assert run("drain", name, "a", f"--reason={FORGED}", f"--url={real.url}").returncode == 0
    sick = client.register(Instance(name, "h", 81), Check(fail, interval=0.02))
    becomes(sick, Is.UNHEALTHY)
    eventually(lambda: sum("forged" in line for line in caplog.messages) == 2)
    assert all(text.isprintable() for text in [*caplog.messages, str(sick.status.last_error)])


def test_a_line_that_cannot_be_formatted_is_left_to_logging():
    record = logging.makeLogRecord({"msg": "%d", "args": ("text",)})
    assert logging.getLogger("discovery").filter(record)
