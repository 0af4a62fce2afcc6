"""Notices a program that accumulates gradients over another number of microbatches than assumed.

Its steps then do other work than the config says, and its throughput would be wrong.
"""

from __future__ import annotations

from typing import Any

import torch

from .link import Link


class AccumulationCheck:
    """Counts the backward passes from its construction to `finish`, one step later."""

    def __init__(self, microbatches: int, must_accumulate: bool, link: Link) -> None:
        self._microbatches = microbatches
        self._must_accumulate = must_accumulate
        self._link = link
        self._passes = 0
        self._backward = torch.autograd.backward
        torch.autograd.backward = self._counted

    def _counted(self, *args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpointing runs a backward pass inside another.
        self._passes += torch._C._current_graph_task_id() == -1
        return self._backward(*args, **kwargs)

    def finish(self) -> None:
        torch.autograd.backward = self._backward
        # With none, the program calls the autograd engine directly, as Megatron does.
        if self._passes in (0, self._microbatches):
            return
        if self._passes > 1:  # It may split its batch itself, or have several losses.
            self._link.send("report", figures={"backward_passes": self._passes})
            self._link.note(
                f"the script ran {self._passes} backward passes in a step. The throughput is right "
                "only if batch counts the samples of them all: to vary gradient accumulation, pass "
                "the script {micro_batch} and {microbatches}"
            )
            return
        message = (
            f"the script ran one backward pass in a step, but this batch needs {self._microbatches}"
            " microbatches of that size"
        )
        hint = (
            "if the script can accumulate gradients, pass it {microbatches}; if not, compare batch "
            "sizes with a sweep that varies batch, and pass it {batch}"
        )
        if self._must_accumulate:
            self._link.refuse(message, hint)
        self._link.note(f"{message}; {hint}")
