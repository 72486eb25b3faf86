"""Many registrations keep the promises that one does, also from far away."""

import time

import pytest

from discovery import ConfigError, Instance, Refused
from discovery import RegistrationState as Is
from discovery.backend import Record
from testbed.cable import Cable
from testbed.meddlers import ConsulMeddler
from tests.support.waiting import TTL, eventually, throughout


def register(client, name, count):
    made = [client.register(Instance(name, "127.0.0.1", port + 1)) for port in range(count)]
    for registration in made:
        registration.wait_ready(30)
    return made


def test_all_are_back_within_ttl_of_a_wipe(single, keep, connect):
    count = 200 if single.kind == "etcd" else 30
    cable = keep(Cable(single.kind, single.server))
    cable.slow(round_trip=0.04)
    register(connect(cable), "web", count)
    single.wipe()
    client = connect(single)
    eventually(lambda: len(client.watch_service("web").snapshot()) == count, within=TTL)


@pytest.mark.parametrize("closing", ["client", "registrar"])
def test_all_are_gone_within_the_second_of_a_close(real, keep, connect, name, closing):
    cable = keep(Cable(real.kind, real.server))
    cable.slow(round_trip=0.05)
    client = connect(cable, ttl=30)
    subject = client if closing == "client" else client.registrar(name)
    register(subject, name, 60)
    started = time.monotonic()
    subject.close()
    assert time.monotonic() - started < 1
    assert len(connect(real).watch_service(name).snapshot()) == 0


def test_many_leave_the_catalog_before_the_agent_withdraws_them_one_by_one(consul, connect, name):
    client, listed = connect(consul, ttl=60), []
    register(registrar := client.registrar(name), name, 20)
    with client._runtime.get().registrations.reconciler.failover.use() as link:
        withdraw_many = link.connection.withdraw_many

    def count_and_withdraw(listings):
        listed.append(len(consul.query(f"/v1/health/service/{name}")))
        withdraw_many(listings)

    link.connection.withdraw_many = count_and_withdraw
    registrar.close()
    assert eventually(lambda: listed)[0] == 0


def test_a_close_keeps_its_second_with_a_registry_that_answers_slowly(real, keep, connect, name):
    cable = keep(Cable(real.kind, real.server))
    client = connect(cable, ttl=30)
    register(client, name, 3)
    cable.slow(round_trip=0.5)
    started = time.monotonic()
    client.close()
    assert time.monotonic() - started < 1


def test_a_record_that_has_changed_costs_its_batch_nothing(real, connect, name):
    client = connect(real)
    records = [Record(Instance(name, "127.0.0.1", port), 1) for port in range(1, 6)]
    connection = client.backend.connect(client.backend.endpoints[0])
    session = connection.open_session()
    assert connection.publish(taken := Record(records[2].instance, 2), session, None)
    written = connection.publish_many([(record, None) for record in records], session)
    assert written == [True, True, False, True, True]
    listings = connection.listings([record.key for record in records])
    assert listings[taken.key].record == taken
    assert connection.publish(Record(records[0].instance, 3), session, listings[records[0].key])
    connection.withdraw_many(listings)
    assert list(connection.listings(listings)) == [records[0].key]
    connection.close_session(session)
    connection.close()


def test_an_agent_that_can_hardly_renew_its_records_is_given_no_more(consul, connect, name):
    client = connect(consul, ttl=6)
    held = register(client, name, 70)
    with client._runtime.get().registrations.reconciler.failover.use() as link:
        listings = link.connection.listings
    link.connection.listings = lambda keys: time.sleep(2.1 * (len(keys) > 1)) or listings(keys)
    throughout(2, lambda: held[0].status.state is Is.VISIBLE)
    late = client.register(Instance(name, "127.0.0.1", 999))
    error = eventually(lambda: late.status.last_error)
    assert isinstance(error, Refused) and "Raise ttl" in str(error)
    link.connection.listings = listings
    late.wait_ready(10)


@pytest.mark.parametrize("field", ["id", "name"])
def test_a_huge_key_is_refused_at_once(real, connect, name, field):
    client, fields = connect(real), {"name": name, "id": "a", field: "x" * 2**21}
    with pytest.raises(ConfigError, match="max_record_bytes"):
        client.register(Instance(host="h", port=80, **fields))
    register(client, name, 2)


@pytest.mark.parametrize(
    "fields", [{"id": "x" * 2**22}, {"tags": ["x" * 2**22]}], ids=["id", "tag"]
)
def test_a_record_that_etcd_refuses_holds_up_no_other(etcd, connect, name, fields):
    client = connect(etcd, max_record_bytes=2**23)
    huge = client.register(Instance(name, "h", 80, **fields))
    assert isinstance(eventually(lambda: huge.status.last_error), Refused)
    others = register(client, name, 2)
    throughout(TTL * 1.2, lambda: all(each.status.state is Is.VISIBLE for each in others))


def test_the_longest_ids_that_consul_is_given_fit_side_by_side(consul, connect, name):
    client = connect(consul, max_record_bytes=2**23)
    ids = [f"{n:02}".ljust(4096 - len(name), "/") for n in range(16)]
    for each in [client.register(Instance(name, "h", 80, id=id)) for id in ids]:
        each.wait_ready(30)
    with pytest.raises(ConfigError, match="4096 bytes"):
        client.register(Instance(name, "h", 80, id=ids[0] + "/"))


def test_a_record_that_a_proxy_turns_away_holds_up_no_other(consul, keep, connect, name):
    proxy = keep(ConsulMeddler(consul.server))
    proxy.meddle = lambda url, *reply: len(url) > 2000 and (414, {}, b"URI Too Long")
    client = connect(proxy)
    long = client.register(Instance(name, "h", 80, id="x" * 3000))
    eventually(lambda: long.status.last_error)
    others = register(client, name, 2)
    throughout(TTL * 1.2, lambda: all(each.status.state is Is.VISIBLE for each in others))
