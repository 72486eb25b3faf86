"""A real interactive shell, on a terminal of its own."""

import contextlib
import os
import pty
import select
import signal
import subprocess

import psutil

from .waiting import eventually

PROMPT = "ready> "


class Shell:
    def __init__(self, **variables):
        self._terminal, theirs = pty.openpty()
        self._output, self._seen = "", 0
        env = {**os.environ, "PS1": PROMPT, "TERM": "dumb", "HISTFILE": "", **variables}
        command = ["setsid", "--ctty", "bash", "--norc", "--noprofile", "--noediting", "-i"]
        self._bash = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        self.type("stty -echo; echo $((6 * 7))\n")
        self.expect("42")
        self.expect(PROMPT)

    def type(self, text):
        os.write(self._terminal, text.encode())

    def expect(self, text):
        """Wait for it to be printed. Return what came between it and the last that was expected."""

        def has_come():
            while select.select([self._terminal], [], [], 0)[0]:
                self._output += os.read(self._terminal, 65536).decode()
            return text in self._output[self._seen :]

        try:
            eventually(has_come)
        except AssertionError:
            raise AssertionError(f"no {text!r} at the end of {self._output!r}") from None
        before = self._output[self._seen :].partition(text)[0]
        self._seen += len(before) + len(text)
        return before

    def close(self):
        for process in psutil.Process(self._bash.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self._bash.kill()
        self._bash.wait()
        os.close(self._terminal)
