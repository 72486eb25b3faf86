"""Instances, and the records that store them."""

import json
import pickle

import pytest

from discovery import ConfigError, Instance
from discovery._formats.records import Record, decode_instance, decode_record, encode_record

# Written by format version 1. Every later release must read these bytes.
VERSION_1 = (
    b'{"Op":0,"Addr":"[::1]:8000","Metadata":null,"discovery":{"v":1,"tags":["a"],'
    b'"meta":{"zone":"z"},"weight":3,"draining":true,"owner":"node-7","incarnation":"17"}}'
)
INSTANCE = Instance("web", "::1", 8000, tags=["a"], meta={"zone": "z"}, weight=3, draining=True)


def test_format_version_1_is_written_and_read():
    record = Record(INSTANCE, 17, "node-7")
    assert encode_record(record) == VERSION_1
    assert decode_record("web", INSTANCE.id, VERSION_1) == record
    assert decode_instance("web", INSTANCE.id, VERSION_1) == INSTANCE


def test_a_later_format_is_read_as_far_as_it_is_known_but_is_not_ours_to_manage():
    later = VERSION_1.replace(b'"v":1', b'"v":2,"more":[]')
    assert decode_instance("web", INSTANCE.id, later) == INSTANCE
    assert decode_record("web", INSTANCE.id, later) is None


def test_an_instance_is_an_immutable_value():
    assert (INSTANCE.id, INSTANCE.address) == ("[::1]:8000", "[::1]:8000")
    assert {pickle.loads(pickle.dumps(INSTANCE)), INSTANCE} == {INSTANCE}
    assert json.dumps(INSTANCE.meta) == '{"zone": "z"}'
    with pytest.raises(TypeError, match="read-only"):
        INSTANCE.meta["zone"] = "elsewhere"
    with pytest.raises(AttributeError):
        INSTANCE.port = 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": ""}, "service name"),
        ({"host": "http://a"}, "not a host name"),
        ({"host": "a/b@c"}, "not a host name"),
        ({"port": 0}, "not a port"),
        ({"port": True}, "not a port"),
        ({"id": ""}, "id"),
        ({"tags": "v2"}, "list of strings"),
        ({"meta": {"n": 1}}, "'n'"),
        ({"weight": 0}, "weight"),
        ({"draining": "no"}, "draining"),
    ],
)
def test_a_bad_instance_is_refused_with_the_cause(fields, cause):
    with pytest.raises(ConfigError, match=cause):
        Instance(**{"name": "web", "host": "a", "port": 80, **fields})
