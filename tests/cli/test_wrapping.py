"""A command cannot tell that `lock` or `register` wraps it."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import DISCOVERY, invoke, prints, running
from tests.support.terminal import PROMPT, Shell
from tests.support.waiting import eventually, reaches, throughout


@pytest.fixture(params=["lock", "register"])
def wrapper(request, etcd, name):
    """The words that come before `--`."""
    own = [name] if request.param == "lock" else [name, "127.0.0.1:80", "--check=none", "--drain=0"]
    return [*DISCOVERY, request.param, *own, f"--url={etcd.url}"]


only_lock = pytest.mark.parametrize("wrapper", ["lock"], indirect=True)
only_register = pytest.mark.parametrize("wrapper", ["register"], indirect=True)


@pytest.fixture
def shell(keep, wrapper):
    return keep(contextlib.closing(Shell(WRAP=shlex.join([*wrapper, "--"]))))


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    return result.returncode, result.stdout, result.stderr


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_the_command_gets_its_own_options_even_without_two_dashes(wrapper):
    words = ["-h", "db1", "--help", "--", "", "-x"]
    assert output_of(*wrapper, "printf", "[%s]", *words) == (0, "[-h][db1][--help][--][][-x]", "")


@pytest.mark.parametrize("words", ["backup --timeout 5", "backup -v --url=memory://", "jq --json"])
def test_an_option_that_could_be_for_either_is_refused(words):
    result = invoke("lock", "--url", "memory://", "job", *words.split())
    assert result.returncode == 2 and "Write -- before the command" in result.stderr


INHERITS = """
grep '^Sig[BI]' /proc/self/status; ls /proc/self/fd; umask; nice; pwd; head -c 3 <&7
env | grep -v '^DISCOVERY_LOCK_TOKEN=\\|^_=\\|^LISTEN_PID=' | sort; test "$LISTEN_PID" = $$
"""


@pytest.mark.parametrize(
    "before",
    ["", "--ignore-signal=HUP,INT,TERM,CHLD --block-signal=USR1,QUIT"],
    ids=["plain", "odd"],
)
def test_it_inherits_just_what_it_would_have_without_the_wrapper(wrapper, before):
    start = f'umask 27; exec env {before} LISTEN_PID=$$ "$@" 7</dev/zero <&-'
    cron = {"PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    plain, wrapped = (
        output_of("bash", "-c", start, "bash", *words, "bash", "-c", INHERITS, env=cron)
        for words in ([], [*wrapper, "--"])
    )
    assert wrapped == plain and plain[0] == 0


@only_lock
def test_a_script_without_a_first_line_runs_as_it_does_under_a_shell(wrapper, tmp_path):
    (script := tmp_path / "job").write_text('echo "ran $1"')
    assert output_of(*wrapper, "--", script)[0] == 126
    script.chmod(0o700)
    assert output_of(*wrapper, "--", script, "a b") == (0, "ran a b\n", "")


CLEANS_UP = """
import os, signal, sys, time
def clean_up(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends it again
    print("cleaning", flush=True)
    sys.stdin.readline()
    print("clean", flush=True)
    os._exit(0)
signal.signal(signal.SIGTERM, clean_up)
print("child", os.getpid(), flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("how", ["", "timeout 60"], ids=["same group", "own group"])
def test_sigterm_reaches_a_scripts_child_which_cleans_up_under_the_lock(
    wrapper, keep, etcd, connect, name, how
):
    script = f'{how} "$0" -c "$1"; echo done'
    command = [*wrapper, "--", "sh", "-c", script, sys.executable, CLEANS_UP]
    process = keep(running(command, stdin=subprocess.PIPE))
    prints(process, "child")
    process.terminate()
    prints(process, "cleaning")
    throughout(1.5, lambda: process.poll() is None)
    assert "lock" not in wrapper or not connect(etcd).lock(name).acquire(0)
    process.stdin.close()
    assert process.wait(30) == 128 + signal.SIGTERM
    prints(process, "clean\n")


@only_lock
def test_what_a_command_leaves_behind_is_stopped_unless_it_is_a_daemon(wrapper):
    script = """
        sleep 60 >/dev/null 2>&1 & echo $!
        setsid sleep 60 >/dev/null 2>&1 & echo $!
        (sleep 0.2; echo flushed >&2) &
    """
    status, pids, errors = output_of(*wrapper, "--", "sh", "-c", script)
    left, daemon = map(int, pids.split())
    psutil.Process(daemon).kill()
    assert (status, errors, is_gone(left)) == (0, "flushed\n", True)


@only_lock
def test_a_command_may_start_a_session_and_is_still_waited_for_and_stopped(wrapper, keep):
    process = keep(
        running([*wrapper, "--", "setsid", "sh", "-c", "sleep 60 & echo child $!; wait"])
    )
    child = int(prints(process, "child").split()[1])
    throughout(1.5, lambda: process.poll() is None)
    process.terminate()
    assert (process.wait(30), is_gone(child)) == (128 + signal.SIGTERM, True)


@only_lock
def test_a_process_that_the_shell_had_started_before_is_left_alone(wrapper):
    script = 'set -m; sleep 60 >/dev/null 2>&1 & echo $!; set +m; exec "$@"'
    _, pid, _ = output_of(
        "bash", "-c", script, "bash", *wrapper, "--", "true", start_new_session=True
    )
    assert not is_gone(int(pid))
    os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_no_child_outlives_a_killed_wrapper(wrapper, keep, kill):
    command = [*wrapper, "--", "sh", "-c", "timeout 60 sh -c 'echo child $$; exec sleep 60'; :"]
    process = keep(running(command, start_new_session=True))
    child = int(prints(process, "child").split()[1])
    eventually(lambda: len(psutil.Process(process.pid).children()) == 2)
    kill(process.pid, signal.SIGKILL)
    eventually(lambda: is_gone(child))


def test_other_signals_reach_only_the_command_and_each_once(wrapper, keep):
    numbers = [signal.SIGHUP, signal.SIGUSR1, signal.SIGABRT, signal.SIGPWR, signal.SIGRTMIN + 3]
    traps = "".join(f"trap 'echo got {number:d}' {number:d}; " for number in numbers)
    script = f"{traps}sleep 60 & echo child $!; while ! wait $!; do kill -0 $! || exit; done"
    process = keep(running([*wrapper, "--", "bash", "-c", script], start_new_session=True))
    child = int(prints(process, "child").split()[1])
    for number in numbers:
        os.killpg(process.pid, number)
        prints(process, f"got {number:d}")
    assert len(process.lines) == 1 + len(numbers) and not is_gone(child)


@only_register
def test_orphans_are_reaped_as_a_containers_first_process_must(wrapper, keep):
    script = "(sleep 60 & echo child $!); exec sleep 60"
    process = keep(running([*wrapper, "--", "sh", "-c", script]))
    orphan = psutil.Process(int(prints(process, "child").split()[1]))
    eventually(lambda: orphan.ppid() == process.pid)
    orphan.kill()
    eventually(lambda: not orphan.is_running())


@only_lock
def test_a_job_that_succeeds_after_a_wait_prints_nothing(wrapper, keep, etcd, connect, name):
    with connect(etcd).lock(name):
        url = f"--url={etcd.url.replace('//', '//127.0.0.1:1,')}"
        process = keep(running([*wrapper, url, "--ttl=2", "--", "true"]))
        throughout(3, lambda: process.poll() is None)
    assert (process.wait(30), process.lines) == (0, [])


ASKS = """'printf "password: " >/dev/tty; stty -echo </dev/tty; read x </dev/tty; echo "got $x"'"""


@pytest.mark.parametrize("line", ["{}", "{} | cat", "echo | {}", "sh -c '\"$@\"; :' sh {}"])
def test_it_can_ask_at_the_terminal(shell, line):
    shell.type(line.format(f"$WRAP sh -c {ASKS}") + '; read y; echo "then $y"\n')
    shell.expect("password: ")
    shell.type("secret\n")
    shell.expect("got secret")
    shell.type("more\n")
    shell.expect("then more")


@only_lock
def test_a_pager_beside_it_can_use_the_terminal_after_it(shell):
    first = "$WRAP sh -c 'echo one? >/dev/tty; read x </dev/tty; echo $x; sleep 2'"
    shell.type(first + " | sh -c 'read x; echo two?; read y </dev/tty; echo got $x $y'\n")
    for question, answer in [("one?", "a\n"), ("two?", "b\n")]:
        shell.expect(question)
        shell.type(answer)
    assert "Stopped" not in shell.expect("got a b")


@only_lock
@pytest.mark.parametrize("script", ["", "sh -c '\"$@\"; :' sh "])
def test_it_is_the_foreground_job_and_a_person_is_told_of_a_wait(
    shell, etcd, connect, name, script
):
    with connect(etcd).lock(name):
        shell.type(script + "$WRAP awk '{print \"foreground:\", $5 == $8}' /proc/self/stat\n")
        assert f":{os.getpid()}'" in shell.expect("holds")
    assert "holds" not in shell.expect("foreground: 1")


def test_ctrl_c_ends_the_shells_loop_too(shell):
    program = "import sys, time; print('round', sys.argv[1], flush=True); time.sleep(60)"
    shell.type(f'for n in 1 2; do $WRAP {sys.executable} -c "{program}" $n; done\n')
    shell.expect("round 1")
    shell.type("\x03")
    assert "round 2" not in shell.expect(PROMPT)


@pytest.mark.parametrize("first", [":", "read x"], ids=["before it reads", "after it has read"])
def test_ctrl_z_stops_it_and_fg_continues_it(shell, tmp_path, first):
    """The script starts no program, since a stop inside `vfork` leaves any shell hanging.

    It waits on a pipe, so that Ctrl-Z does not come at the instant when it is given the terminal.
    """
    os.mkfifo(pipe := tmp_path / "pipe")
    script = f'echo begins; {first}; echo child $$ runs; read x <&3; read x; echo "got $x"'
    shell.type(f"$WRAP sh -c '{script}' 3<>{shlex.quote(str(pipe))}\n")
    shell.expect("begins")
    shell.type("a line\n" if first == "read x" else "")
    shell.expect("child")
    child = psutil.Process(int(shell.expect("runs")))
    shell.type("\x1a")
    shell.expect("Stopped")
    assert child.status() == psutil.STATUS_STOPPED
    shell.type("fg\n")
    eventually(lambda: child.status() != psutil.STATUS_STOPPED)
    pipe.write_text("go on\n")
    shell.type("it\n")
    shell.expect("got it")


@only_lock
def test_a_job_whose_lock_ran_out_while_it_was_stopped_does_not_go_on(shell, etcd, connect, name):
    shell.type("${WRAP% --} --ttl=2 -- sh -c 'sleep 1 & echo runs; wait; echo too $0' late\n")
    shell.expect("runs")
    shell.type("\x1a")
    shell.expect("Stopped")
    assert connect(etcd).lock(name).acquire(30)
    shell.type("fg >/dev/null; echo status $?\n")
    assert "too late" not in shell.expect("status 76")


@only_register
def test_ctrl_c_reaches_a_server_only_after_the_withdrawal(shell, etcd, connect, name):
    shell.type("${WRAP% --} --drain=60 -- sh -c 'echo child $$ runs; exec sleep 60'\n")
    shell.expect("child")
    child, watcher = int(shell.expect("runs")), connect(etcd).watch_service(name)
    reaches(watcher, {"127.0.0.1:80"})
    shell.type("\x03")
    reaches(watcher, {})
    assert not is_gone(child)
