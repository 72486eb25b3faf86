"""The library never harms the process that it is in, and outlasts that process's shortages."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from discovery import Check, Instance, NotReady, State, Unavailable
from discovery import RegistrationState as Is
from discovery._cli.local.http import request
from testbed.cable import Cable
from tests.support.commands import prints, python, running
from tests.support.manual import example
from tests.support.shortages import no_descriptors, no_threads
from tests.support.upstreams import reserve_port
from tests.support.waiting import TTL, Recorder, becomes, eventually, reaches, throughout

SUPPORT = Path(__file__).parent.parent / "support"


def limited(url, name, how):
    return running([sys.executable, SUPPORT / "limited.py", url, name, how], stdin=subprocess.PIPE)


@pytest.mark.parametrize("when", ["at the start", "later"])
@pytest.mark.parametrize("what", ["descriptors", "threads"])
def test_a_cut_link_at_a_real_limit_is_reported_and_outlasted(real, keep, name, what, when):
    cable = keep(Cable(real.kind, real.server))
    process = keep(limited(cable.url, name, f"shortage {what} {when.split()[-1]}"))
    prints(process, "short")
    cable.cut()
    real.put(name, b"1")
    print(file=process.stdin, flush=True)
    prints(process, "noticed")
    time.sleep(1)
    cable.mend()
    print(file=process.stdin, flush=True)
    prints(process, "survived")
    assert process.wait(10) == 0


@pytest.mark.parametrize("limit", ["max_bytes 5000000", "max_entries 100"])
def test_a_refusal_is_quick_and_cheap(single, keep, limit):
    small = {f"k/a{n:03}": b"" for n in range(60)}  # so that a large page is expected to fit
    single.transact(small)
    # Consul builds its whole reply before it sends any, which must not take it a timeout.
    for n in range(40 if (single.kind, limit[:9]) == ("consul", "max_bytes") else 200):
        single.put(f"k/b{n:03}", bytes(380_000 if "bytes" in limit else 4000))
    prints(keep(limited(single.url, "k/", f"refusal {limit}")), "survived")


@pytest.mark.parametrize("how", ["user=os.getuid()", "preexec_fn=os.getpid"])
def test_children_that_take_a_real_fork_survive_beside_an_etcd_watcher(etcd, name, how):
    python(
        f"""
        import discovery, os, subprocess, sys
        discovery.Client(sys.argv[1]).watch_prefix(sys.argv[2]).wait_ready()
        for _ in range(500 if "user" in {how!r} else 50):
            subprocess.run(["true"], {how}, check=True)
        """,
        etcd.url,
        name,
    )


@pytest.mark.parametrize(
    "thread", ["", "watch", "session", "freshness", "registrations", "callback"]
)
def test_each_thread_is_started_once_there_is_one(etcd, connect, name, thread):
    client, heard, states = connect(etcd), [], []
    watcher = client.watch_service(name)
    if thread == "":  # only the scheduler runs
        client._runtime.get()._scheduler.thread.start()
    with no_threads(f"discovery-{thread}") as failed:
        watcher.subscribe(heard.append)
        watcher.subscribe_state(states.append)
        registration = client.register(Instance(name, "127.0.0.1", 80), check=lambda: True)
        eventually(lambda: len(failed) > 1)
    eventually(lambda: heard and len(heard[-1].snapshot) == 1, within=TTL)
    eventually(lambda: states and states[-1].state is State.LIVE, within=TTL)
    becomes(registration, Is.VISIBLE, within=TTL)
    becomes(client.session, State.LIVE, within=TTL)
    proven_at = watcher._watch.get().store.state.proven_at
    eventually(lambda: watcher._watch.get().store.state.proven_at > proven_at, within=TTL)


def test_with_no_thread_at_all_each_call_says_so_and_the_next_tries_again(memory, connect):
    client = connect(memory)
    watcher = client.watch_prefix("k/")
    with no_threads():
        assert "cannot start the thread" in str(watcher.status.last_error)
        assert client.session.status.state is State.STARTING
        with pytest.raises(NotReady, match="cannot start the thread"):
            watcher.wait_ready(0.2)
        for call in (
            lambda: watcher.subscribe(print),
            lambda: client.register(Instance("web", "127.0.0.1", 80)),
        ):
            with pytest.raises(Unavailable, match="cannot start the thread"):
                call()
    watcher.wait_ready()
    assert not client.registrations


def test_checks_and_listeners_lose_nothing_in_a_shortage_of_threads(memory, connect):
    client, healthy = connect(memory, ttl=0.5), [True]
    check = Check(lambda: healthy[0], interval=0.05)
    registration = client.register(Instance("web", "127.0.0.1", 80), check)
    registration.wait_ready()
    recorder = Recorder(watcher := client.watch_prefix("k/"))
    with no_threads() as failed:
        healthy[0] = False
        memory.stop()
        becomes(watcher, State.STALE)
        memory.put("k/a", b"1")
        memory.start()
        reaches(watcher, {"k/a": b"1"})
    assert failed
    recorder.heard([({"k/a": b"1"}, {}, {})])
    eventually(lambda: recorder.states == [State.LIVE, State.STALE, State.LIVE])
    becomes(registration, Is.UNHEALTHY, within=1)
    healthy[0] = True
    becomes(registration, Is.VISIBLE, within=1)


def test_a_check_that_gets_no_thread_fails_like_one_that_hangs(memory, connect):
    check = Check(lambda: True, interval=0.2, timeout=0.1)
    registration = connect(memory).register(Instance("web", "127.0.0.1", 80), check)
    registration.wait_ready()
    with no_threads():
        becomes(registration, Is.UNHEALTHY, within=2)
        assert "cannot start the thread" in str(registration.status.last_error)
    becomes(registration, Is.VISIBLE, within=2)


def test_every_socket_is_opened_again_after_a_shortage_of_descriptors(real, keep, connect, name):
    cable = keep(Cable(real.kind, real.server))
    client = connect(cable)
    registration = client.register(Instance(name, "127.0.0.1", 80), Check.tcp(cable.address))
    subjects = [client.watch_service(name), client.watch_members(), client.session]
    registration.wait_ready()
    for subject in subjects:
        becomes(subject, State.LIVE)
    with no_descriptors():
        cable.drop_connections()
        for subject in subjects:
            becomes(subject, State.STALE, within=TTL + 0.1)
        with pytest.raises(Unavailable):
            client.put(name, b"1")
    for subject in subjects:
        becomes(subject, State.LIVE, within=TTL)
    reaches(subjects[0], {"127.0.0.1:80"}, within=2 * TTL)


def test_an_exit_that_can_start_no_thread_withdraws_at_once(real, connect, name, tmp_path):
    """So it is on Python 3.12.1."""
    python(
        """
        import atexit, discovery, sys, threading
        client = discovery.Client(sys.argv[1], ttl=60, cache_dir=sys.argv[3])
        client.watch_service(sys.argv[2]).subscribe_state(lambda status: None)
        client.register(discovery.Instance(sys.argv[2], "127.0.0.1", 80)).wait_ready()
        client.watch_service(sys.argv[2]).wait_ready()

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        atexit.register(setattr, threading.Thread, "start", refuse)
        """,
        real.url,
        name,
        tmp_path,
    )
    assert len(connect(real).watch_service(name).snapshot()) == 0


@pytest.mark.manual
def test_the_manuals_way_withdraws_on_sigterm_under_uvicorn(etcd, keep, connect, tmp_path, name):
    code, port = example("deployment.md", "asgi.py"), reserve_port(keep)
    (tmp_path / "asgi.py").write_text(code.replace('"web"', repr(name)))
    command = [sys.executable, "-m", "uvicorn", "asgi:app", f"--port={port}"]
    server = keep(running(command, cwd=tmp_path, env={"DISCOVERY_URL": f"{etcd.url}?ttl=60"}))
    watcher = connect(etcd).watch_service(name)
    eventually(lambda: watcher.snapshot() and request(port, "/")[0])
    server.terminate()
    server.wait(10)
    reaches(watcher, {}, within=1)


@pytest.mark.parametrize("ours_first", [True, False])
def test_etcd_works_beside_protos_of_the_same_names(etcd, name, ours_first):
    ours = "import discovery; discovery.Client(sys.argv[1]).put(sys.argv[2], 'written')"
    theirs = (
        "from google.protobuf import descriptor_pb2 as d, descriptor_pool as p\n"
        "for file in 'auth.proto', 'kv.proto', 'rpc.proto':\n"
        "    p.Default().Add(d.FileDescriptorProto(name=file, package='app'))"
    )
    python("\n".join(["import sys", *[ours, theirs][:: 1 if ours_first else -1]]), etcd.url, name)
    assert etcd.get(name).value == b"written"


@pytest.mark.parametrize("closed", [False, True])
def test_a_client_for_each_request_gets_one_warning(closed):
    result = python(
        f"""
        import discovery
        def view():
            client = discovery.Client("memory://")
            client.watch_prefix("k/").wait_ready()
            {closed} and client.close()
        for _ in range(30):
            view()
        """
    )
    assert result.stderr.count("Is a Client made for each request") == (not closed)
    assert closed or "in view" in result.stderr


@pytest.mark.parametrize("registry_is", ["up", "down", "frozen"])
def test_a_child_that_was_idle_uses_its_parents_snapshot_only_for_want_of_a_read(registry_is):
    python(
        """
        import discovery, os, sys, time
        from discovery_backends.memory.backend import MemoryConnection
        client = discovery.Client("memory://", ttl=0.3)
        store, api = client.backend.store, client.watch_service("api")
        store.commit({"/services/api/a": b"dead:80"})
        assert api.select().host == "dead"
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        time.sleep(0.4)
        store.commit({"/services/api/a": b"new:80"})
        if sys.argv[1] == "down":
            store.stop()
        read = MemoryConnection.read
        delay = 60 if sys.argv[1] == "frozen" else 0.1
        MemoryConnection.read = lambda *arguments: time.sleep(delay) or read(*arguments)
        assert api.select().host == ("new" if sys.argv[1] == "up" else "dead")
        status = api.status
        assert sys.argv[1] == "up" or (status.state.value == "stale" and status.last_error)
        os._exit(0)
        """,
        registry_is,
    )


@pytest.mark.parametrize(
    ("module", "library", "remedy"),
    [
        ("requests", "requests", "'requests' extra"),
        ("httpx", "httpx", "'httpx' extra"),
        ("flask", "flask", "pip install flask"),
        ("django", "django", "pip install django"),
        ("prometheus", "prometheus_client", "pip install prometheus-client"),
    ],
)
def test_an_integration_without_its_library_says_what_to_install(module, library, remedy):
    result = python(
        f"""
        import sys
        sys.modules[{library!r}] = None
        try:
            import discovery.contrib.{module}
        except ModuleNotFoundError as error:
            print(error)
        """
    )
    assert remedy in result.stdout


def test_a_task_that_raises_loses_neither_another_nor_its_own_turn(memory, connect):
    runtime, ran = connect(memory)._runtime.get(), []

    def failing_once(name):
        def task():
            ran.append(name)
            if ran.count(name) == 1:
                raise MemoryError

        return task

    for name in "ab":
        runtime._scheduler.after(0.05, failing_once(f"timer {name}"))
        runtime._pool.submit(failing_once(f"pool {name}"))
    eventually(lambda: len(ran) == 8, within=3)
    throughout(0.2, lambda: len(ran) == 8)


def test_a_client_that_only_wrote_and_was_dropped_leaves_no_socket(etcd, name):
    python(
        """
        import discovery, gc, psutil, sys, waiting
        for _ in range(20):
            discovery.Client(sys.argv[1]).put(sys.argv[2], b"")
        gc.collect()
        waiting.eventually(lambda: not psutil.Process().net_connections(), within=5)
        """,
        etcd.url,
        name,
    )


EVERYTHING = """
import discovery, sys
from waiting import reaches
url, name = sys.argv[1:]
with discovery.Client(url) as client:
    watcher = client.watch_service(name)
    watcher.wait_ready(10), client.watch_members().wait_ready(10)
    client.register(discovery.Instance(name, "a", 1, id="a"))
    reaches(watcher, {"a"}, within=10)
    with client.lock(name):
        assert watcher.status.resumes == watcher.status.resyncs == 0
print(sorted({module.partition(".")[0] for module in sys.modules} & {"grpc", "etcd3"}))
"""


def test_watching_registering_and_locking_on_etcd_never_import_grpc(etcd, name):
    assert python(EVERYTHING, etcd.url, name).stdout == "[]\n"


def test_everything_works_under_opentelemetry_instrument(real, name):
    program = Path(sys.executable).with_name("opentelemetry-instrument")
    exporters = ["--traces_exporter=console", "--metrics_exporter=none", "--logs_exporter=none"]
    command = [program, *exporters, sys.executable, "-c", EVERYTHING, real.url, name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=SUPPORT)
    assert result.stdout == "['grpc']\n", result.stderr  # it has patched grpcio, and made no span
