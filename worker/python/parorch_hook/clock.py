"""Moments in a program whose device runs behind its host."""

from __future__ import annotations

import time
from typing import Any

import torch


class Mark:
    """When the device has done all that was queued before. Making one waits for nothing."""

    def __init__(self, device: torch.device) -> None:
        self._host_s = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def ms_since(self, earlier: Mark) -> float:
        if self._event is None or earlier._event is None:
            return (self._host_s - earlier._host_s) * 1e3
        earlier.wait()
        self.wait()
        return float(earlier._event.elapsed_time(self._event))


def capturing() -> bool:
    """Whether work is being recorded into a CUDA graph, and so does not run."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
