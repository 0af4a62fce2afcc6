"""Times a program's training steps by its optimizers' steps.

One training step may call several optimizers, or one optimizer on one part of the parameters after
another, as DeepSpeed does. But it updates no parameter twice. So a step begins where an optimizer
comes to a parameter again, and lasts from the end of that call to the end of the next such call.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
from collections import deque
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import Optimizer

from .accumulation import AccumulationCheck
from .clock import Mark, capturing
from .link import Link, seat
from .memory import Memory
from .settings import Settings

if TYPE_CHECKING:
    from .projection import Projection

# A rank that has finished waits to be ended. It goes on after this long, in case a rank that steps
# less often needs it.
PARKED_S = 30


class _Call:
    """What one call of an optimizer's step works on."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._held = set(map(id, parameters))
        self._updated = {id(p) for p in parameters if p.grad is not None} or self._held
        self._autograd_nodes = torch._C._autograd._get_sequence_nr()

    def repeats(self, earlier: _Call) -> bool:
        """After a forward pass it does even with other gradients, as of another task's head."""
        if self._autograd_nodes != earlier._autograd_nodes:
            return not self._held.isdisjoint(earlier._held)
        return not self._updated.isdisjoint(earlier._updated)


class StepTimer:
    def __init__(self, settings: Settings, link: Link, projection: Projection | None) -> None:
        self._settings = settings
        self._link = link
        self._projection = projection
        self._memory = Memory(settings, link)
        self._step = -1
        self._calls: dict[int, list[_Call]] = {}  # By optimizer, in this step.
        self._optimizers: set[int] = set()  # Of the step before.
        self._device: torch.device | None = None  # Set during the first call of a step.
        self._unreported: deque[tuple[int, Mark]] = deque()
        self._previous: Mark | None = None
        self._accumulation: AccumulationCheck | None = None
        self._finished = False
        self._pid = 0

    def install(self) -> None:
        if not hasattr(torch, "_disable_dynamo"):
            self._link.refuse(
                f"measure needs PyTorch 2.1 or later, and this is {torch.__version__}",
                "step_pattern reads the steps of any program from its output",
            )
        hooks = sys.modules[Optimizer.__module__]
        self._hook_caller = Optimizer.profile_hook_step(lambda: None).__code__
        # torch.compile must not trace these, and can mark only a plain function so.
        untraced = torch._disable_dynamo
        hooks.register_optimizer_step_pre_hook(untraced(lambda each, *_: self._before(each)))
        hooks.register_optimizer_step_post_hook(untraced(lambda *_: self._after()))
        self._memory.install()
        if self._projection:
            self._projection.on_communicators = self._memory.cap
        atexit.register(self._at_exit)

    def _nested(self) -> bool:
        """Whether another optimizer's step, such as a wrapper's or a subclass's, made this call."""
        calls = 0
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            calls += frame.f_code is self._hook_caller
            frame = frame.f_back
        return calls > 1

    def _before(self, optimizer: Optimizer) -> None:
        if self._finished or self._nested():
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if not parameters:
            return
        call = _Call(parameters)
        if self._step < 0 or any(map(call.repeats, self._calls.get(id(optimizer), ()))):
            self._begin_step(parameters[0].device)
        self._calls.setdefault(id(optimizer), []).append(call)

    def _begin_step(self, device: torch.device) -> None:
        if self._step == self._settings.last_step:
            self._finish()
            return
        if capturing():
            self._link.refuse(
                "the program captures its optimizer step in a CUDA graph, and replays are not seen",
                "step_pattern, without measure, reads the steps from its output",
            )
        self._pid = os.getpid()
        self._step += 1
        self._check_accumulation()
        if self._step > self._settings.warmup + 1 and self._optimizers != self._calls.keys():
            self._link.note(
                "some optimizers step less often than others, so the steps differ: go by the mean "
                "of step_ms.samples, or use step_pattern"
            )
        self._optimizers = set(self._calls)
        self._calls.clear()
        self._device = device

    def _check_accumulation(self) -> None:
        settings = self._settings
        if self._step == 0 and settings.microbatches:
            self._accumulation = AccumulationCheck(
                settings.microbatches, settings.must_accumulate, self._link
            )
        elif self._step == 1 and self._accumulation:
            self._accumulation.finish()

    def _after(self) -> None:
        if self._device is None or self._nested():
            return
        self._unreported.append((self._step, Mark(self._device)))
        self._device = None
        is_last = self._step == self._settings.last_step
        if self._projection:
            self._projection.end_step(self._step, is_last)
        if self._step == 0:  # The program may have lifted the cap since.
            self._memory.cap(
                self._projection.communicators() if self._projection else seat()[1] > 1
            )
        self._report(wait=is_last or self._step == 0)

    def _report(self, wait: bool) -> None:
        """Sends the steps that the device has finished."""
        while self._unreported and (wait or self._unreported[0][1].passed()):
            step, mark = self._unreported.popleft()
            mark.wait()
            figures: dict[str, Any] = dict(self._memory.figures())
            if self._projection:
                figures.update(self._projection.figures(step))
            self._link.send("report", figures=figures)
            if self._settings.report_steps:
                ms = mark.ms_since(self._previous) if self._previous else None
                self._link.send("step", step=step, ms=ms)
            self._previous = mark

    def _finish(self) -> None:
        """Only now, before one update too many, has the last step's logging or saving ended."""
        self._finished = True
        if not self._settings.report_steps:
            return
        sys.stdout.flush()
        on_main_thread = threading.current_thread() is threading.main_thread()
        # The program's own handler might begin a checkpoint, and be killed halfway.
        handler = signal.signal(signal.SIGTERM, signal.SIG_DFL) if on_main_thread else None
        self._link.send("finished")
        time.sleep(PARKED_S)
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)

    def _at_exit(self) -> None:
        # After an uncaught exception the device may never finish.
        if self._pid == os.getpid() and not hasattr(sys, "last_value"):
            self._report(wait=True)
