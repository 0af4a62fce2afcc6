"""Under `launcher: own`, tells parorch what each rank prints and how it ends.

Only a parent learns how a process ended, and a launcher mixes its ranks' output. So the process
that the launcher started forks: the child goes on as the rank, and the parent watches it. The
launcher still gets all the output and the exit status, and its signals reach the rank.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import select
import signal
from typing import NoReturn

from .link import connect, line

POLL_S = 0.02
PR_SET_PDEATHSIG = 1
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class _Stream:
    """Standard output or error of the rank."""

    def __init__(self, descriptor: int, role: str) -> None:
        self.descriptor = descriptor
        self.connection = connect(role)
        self.source, self.sink = os.pipe()

    def fileno(self) -> int:
        return self.source

    def relay(self) -> bool:
        """False at the stream's end."""
        data = rest = os.read(self.source, 1 << 20)
        with contextlib.suppress(OSError):
            self.connection.sendall(data)
        with contextlib.suppress(OSError):
            while rest:
                rest = rest[os.write(self.descriptor, rest) :]
        return bool(data)


class _Supervisor:
    def __init__(self) -> None:
        self.link = connect("supervisor")
        self.streams = [_Stream(1, "stdout"), _Stream(2, "stderr")]
        self.stopped = False  # By the launcher, so that how it ends is no evidence.
        self.wrapped = _parent_is_rank()

    def become_rank(self) -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        self.link.close()
        for stream in self.streams:
            os.dup2(stream.sink, stream.descriptor)
            os.close(stream.sink)
            os.close(stream.source)
            stream.connection.close()

    def watch(self, rank: int) -> NoReturn:
        def forward(number: int, _: object) -> None:
            self.stopped = self.stopped or number in ENDING_SIGNALS
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank, number)

        for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, forward)
        for stream in self.streams:
            os.close(stream.sink)
        while True:
            self._relay(POLL_S)
            changed, status = os.waitpid(rank, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not changed:
                continue
            self._relay(0)
            with contextlib.suppress(OSError):
                news = {"wait_status": status, "stopped": self.stopped, "wrapped": self.wrapped}
                self.link.sendall(line("status", **news))
            if os.WIFEXITED(status):
                os._exit(os.WEXITSTATUS(status))
            if os.WIFSIGNALED(status):
                _die_of(os.WTERMSIG(status))

    def _relay(self, timeout_s: float) -> None:
        for stream in select.select(self.streams, [], [], timeout_s)[0]:
            if not stream.relay():
                self.streams.remove(stream)


def _parent_is_rank() -> bool:
    """As is a shell script that the launcher started, and that runs this Python among others."""
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/environ", "rb") as variables:
        return b"\0LOCAL_RANK=" in b"\0" + variables.read()
    return False


def _die_of(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The rank's core is the one to keep.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)


def supervise() -> None:
    """Returns in the child only."""
    supervisor = _Supervisor()
    if rank := os.fork():
        supervisor.watch(rank)
    supervisor.become_rank()
