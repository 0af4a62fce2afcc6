"""A rank's peak memory, and the cap that makes its GPU stand in for a smaller one."""

from __future__ import annotations

import os
import resource
from collections.abc import Callable
from typing import Any

import torch

from .link import Link, seat
from .settings import Settings

PEAKS = {"peak_bytes": "allocated_bytes", "peak_reserved_bytes": "reserved_bytes"}


class Memory:
    def __init__(self, settings: Settings, link: Link) -> None:
        self._settings = settings
        self._link = link
        self._peaks = dict.fromkeys(PEAKS, 0)
        self._fraction = 1.0

    def install(self) -> None:
        # Programs that log their memory reset its peak.
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            if hasattr(torch._C, name):
                setattr(torch._C, name, self._reading_first(getattr(torch._C, name)))

        def first_cap() -> None:
            device = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
            self.cap(0 if self._settings.projection else seat()[1] > 1, device)

        torch.cuda._lazy_call(first_cap)

    def figures(self) -> dict[str, int]:
        """The allocator's peaks on the fullest GPU, or without one the peak resident set."""
        self._read()
        if self._peaks["peak_bytes"]:
            return self._peaks
        return {"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}

    def cap(self, communicators: int, device: int | None = None) -> None:
        """Leaves PyTorch's allocator what CUDA's context and NCCL's buffers would leave it."""
        settings = self._settings
        if not (settings.memory_limit_bytes or settings.projection):
            return
        if device is None:
            if not torch.cuda.is_initialized():
                return
            device = torch.cuda.current_device()
        total = torch.cuda.get_device_properties(device).total_memory
        room = min(settings.memory_limit_bytes or total, total) - settings.library_bytes
        fraction = max(room - communicators * settings.communicator_bytes, 0) / total
        # The program may have set one of its own, which PyTorch tells from 2.6 on.
        current = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: self._fraction)
        if fraction < current(device) - 1e-6:
            self._fraction = fraction
            torch.cuda.set_per_process_memory_fraction(fraction, device)
        if torch.cuda.is_initialized():
            self._check_reserved(device, fraction * total, communicators)

    def _check_reserved(self, device: int, cap_bytes: float, communicators: int) -> None:
        """A cap holds only for what is reserved after it."""
        if torch.cuda.memory_reserved(device) > cap_bytes:
            torch.cuda.empty_cache()
        if (reserved := torch.cuda.memory_reserved(device)) > cap_bytes:
            self._link.fail(
                "OOM",
                f"PyTorch holds {reserved / 1e9:.2f} GB, and CUDA and {communicators:d} NCCL "
                f"communicators leave it {cap_bytes / 1e9:.2f} GB",
                "shard more, recompute, or lower the microbatch",
            )

    def _read(self) -> None:
        if not torch.cuda.is_initialized():
            return
        for device in range(torch.cuda.device_count()):
            stats = torch.cuda.memory.memory_stats_as_nested_dict(device)
            for figure, name in PEAKS.items():
                self._peaks[figure] = max(self._peaks[figure], stats[name]["all"]["peak"])

    def _reading_first(self, reset: Callable[..., Any]) -> Callable[..., Any]:
        def read_and_reset(*arguments: Any) -> Any:
            self._read()
            return reset(*arguments)

        return read_and_reset
