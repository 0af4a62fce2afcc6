"""Tells parorch how a training program is doing. Copy this file: it needs only Python.

Outside parorch every call does nothing, so the same program runs under torchrun.
docs/protocol.md describes the messages.
"""

from __future__ import annotations

import json
import math
import os
import socket
from typing import Any, NoReturn


def _number(value: float | None) -> float | str | None:
    """JSON has no nan or inf, so they travel as words."""
    if value is None:
        return None
    return float(value) if math.isfinite(value) else str(float(value))


class Reporter:
    """One rank's line to parorch."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        if path := os.environ.get("PARORCH_SOCKET"):
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(path)
            self._send("hello", rank=int(os.environ["RANK"]))

    def job(self) -> dict[str, Any] | None:
        """The resolved keys as "config" and the model's shape as "model"; None outside parorch."""
        if self._socket is None:
            return None
        self._send("get", key="job")
        with self._socket.makefile("rb") as replies:
            return dict(json.loads(replies.readline())["value"])

    def progress(self, phase: str, step: int = -1) -> None:
        """Says where this rank is, so that a failure or a stall can be placed."""
        self._send("progress", phase=phase, step=step)

    def step(
        self,
        step: int,
        ms: float | None = None,
        loss: float | None = None,
        grad_norm: float | None = None,
    ) -> None:
        """Reports a finished step, counted from 0 with the warm-up."""
        self._send("step", step=step, ms=ms, loss=_number(loss), grad_norm=_number(grad_norm))

    def report(self, **figures: object) -> None:
        """Adds figures to the record, such as engine, parameters or peak_bytes."""
        self._send("report", figures=figures)

    def refuse(self, reason: str) -> NoReturn:
        """Ends a config that this program cannot run, as `invalid`."""
        self._send("error", status="invalid", message=reason, shared=True)
        raise SystemExit(reason)

    def _send(self, kind: str, **fields: object) -> None:
        if self._socket is not None:
            self._socket.sendall(json.dumps({"type": kind, **fields}).encode() + b"\n")
