"""Notices a program that is given a microbatch size, but does not accumulate gradients.

Its steps then do less work than the config says, and the smallest microbatch would look fastest.
"""

from __future__ import annotations

from typing import Any

import torch

from .link import Link

HINT = (
    "if the script can accumulate gradients, pass it {microbatches}; if not, compare batch sizes "
    "with a sweep that varies batch, and pass it {batch}"
)


class AccumulationCheck:
    """Counts the backward passes from its construction to `finish`, one step later."""

    def __init__(self, microbatches: int, must_accumulate: bool, link: Link) -> None:
        self._microbatches = microbatches
        self._must_accumulate = must_accumulate
        self._link = link
        self._passes = 0
        self._depth = 0  # Reentrant checkpointing runs a backward pass inside another.
        self._backward = torch.autograd.backward
        torch.autograd.backward = self._counted

    def _counted(self, *args: Any, **kwargs: Any) -> Any:
        self._passes += self._depth == 0
        self._depth += 1
        try:
            return self._backward(*args, **kwargs)
        finally:
            self._depth -= 1

    def finish(self) -> None:
        torch.autograd.backward = self._backward
        if self._passes != 1:  # With none, it calls the autograd engine in another way.
            return
        message = (
            f"the script ran one backward pass in a step, but this batch needs {self._microbatches}"
            " microbatches of that size"
        )
        if self._must_accumulate:
            self._link.refuse(message, HINT)
        self._link.note(f"{message}; {HINT}")
