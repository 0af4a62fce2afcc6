"""The hook's line to the orchestrator; common/protocol/messages.hpp has the messages."""

from __future__ import annotations

import json
import os
import socket
import sys
from typing import NoReturn


def seat() -> tuple[int, int]:
    """This process's rank and the world size. A program that spawns its ranks sets no variables."""
    dist = sys.modules.get("torch.distributed")
    if hasattr(dist, "is_initialized") and dist and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def line(kind: str, **fields: object) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


def connect(role: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["PARORCH_SOCKET"])
    rank, world_size = seat()
    connection.sendall(line("hello", rank=rank, world_size=world_size, role=role))
    return connection


class Link:
    """Connects with its first message."""

    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        self._notes: list[str] = []

    def send(self, kind: str, **fields: object) -> None:
        if self._connection is None:
            self._connection = connect("hook")
        self._connection.sendall(line(kind, **fields))

    def note(self, sentence: str) -> None:
        """Adds to the record's notes, once."""
        if sentence not in self._notes:
            self._notes.append(sentence)
            self.send("report", figures={"notes": self._notes})

    def refuse(self, message: str, hint: str) -> NoReturn:
        self.fail("invalid", message, hint)

    def fail(self, status: str, message: str, hint: str) -> NoReturn:
        """Ends the run. It raises nothing, since the program might catch that."""
        self.send("error", status=status, message=message, hint=hint, shared=status == "invalid")
        print(f"parorch: {message}; {hint}", file=sys.stderr, flush=True)
        os._exit(1)
