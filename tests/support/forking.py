"""A program that forks while it watches: `python forking.py URL NAME HOW`. It fails by assert."""

import sys

URL, NAME, HOW = sys.argv[1:]
if HOW == "gevent":
    from gevent import monkey

    monkey.patch_all()

import contextlib  # noqa: E402
import os  # noqa: E402
import signal  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402

from waiting import TTL, eventually, reaches, throughout  # noqa: E402

if HOW == "no hooks":  # as under uWSGI
    os.register_at_fork = lambda **hooks: None

import discovery  # noqa: E402

client = discovery.Client(URL, ttl=TTL)
flags, service, heard = client.watch_prefix(f"{NAME}/"), client.watch_service(NAME), []
client.put(f"{NAME}/key", b"parent")
flags.subscribe(heard.append)
registration = client.register(discovery.Instance(NAME, "127.0.0.1", 80, id="parent"))
registrar = client.registrar(NAME)
reaches(service, {"parent"})
reaches(flags, {f"{NAME}/key": b"parent"})
service.select(key="builds the ring")
session = eventually(lambda: client.session.status.id)
many = [client.watch_prefix(f"{NAME}/{n}/") for n in range(15 * (HOW == "gevent"))]
for watcher in many:
    watcher.wait_ready()


@contextlib.contextmanager
def locks_held():
    runtime, watch = client._runtime.get(), flags._watch.get()
    locks = [
        runtime.lock,
        runtime.failover._lock,
        runtime.registrations.desired.changed,
        runtime._scheduler._lock,
    ]
    locks += [watch.store._changed, watch.store.listeners._delivering]
    locks += [service.balancer._traffic.get()._lock]
    held, done = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in locks:
                lock.acquire()
                stack.callback(lock.release)
            held.set()
            done.wait()

    threading.Thread(target=hold, daemon=True).start()
    held.wait()
    yield done


def child(round):
    signal.alarm(20)
    before = len(heard)
    assert f"{NAME}/key" in flags.snapshot() and flags.status.age < TTL
    assert service.select(key="k").id == "parent"
    assert registration.status.state is discovery.RegistrationState.CLOSED
    client.put(f"{NAME}/key", str(round))
    reaches(flags, {f"{NAME}/key": str(round).encode()})
    eventually(lambda: len(heard) > before)
    assert [dict(change.updated) for change in heard[before:]] == [dict(flags.snapshot())]
    assert eventually(lambda: client.session.status.id) != session
    registration.close()
    registrar.close()
    if round % 2:
        client.close()
    sys.exit(0)  # runs the atexit handlers, as a gunicorn worker does


for round in range(10):
    with locks_held() as release:
        pid = os.fork()
    if pid == 0:
        child(round)
    release.set()
    assert (status := os.waitpid(pid, 0)[1]) == 0, status
    reaches(flags, {f"{NAME}/key": str(round).encode()})
    eventually(lambda: heard[-1].snapshot is flags.snapshot())

throughout(0.5, lambda: "parent" in service.snapshot())
assert client.session.status.id == session
assert all(w.status.resumes == w.status.resyncs == 0 for w in [flags, service, *many])

if os.fork() == 0:  # it outlives its parent, whose registration must still expire
    signal.alarm(20)
    reaches(service, set(), within=TTL + 2)
    print("expired", flush=True)
    os._exit(0)
time.sleep(0.2)
os.kill(os.getpid(), signal.SIGKILL)
