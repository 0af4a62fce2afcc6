"""What a projected rank receives from other ranks, and when its pipeline is at work.

Any finite values will do for activations and gradients. Integers are shapes, flags and pickled
objects, and must be right. The stages run in turn, so a stage is given what an earlier one really
sent. From any other rank it gets back what it last sent itself, as a gradient has its
activation's shape.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from .clock import Mark, capturing
from .groups import around_calls, over_nccl, tensors_in
from .imports import after_import
from .link import Link
from .settings import ProjectionSettings

LARGEST_KEPT_BYTES = 1 << 20  # Larger ones are data, such as masks, and arrive as zeros.
MOST_KEPT_BYTES = 64 << 20


def _kind(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _is_integer(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def _bytes_of(tensor: torch.Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


def _inside_model() -> bool:
    """Ring attention and expert parallelism send from within a pass, a pipeline between passes."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame is not None or torch._C._current_graph_task_id() != -1


def _derive_gradient_shapes(module: Any) -> None:
    """Later versions of PyTorch's pipelines want a gradient's shape in a class of its own."""
    if not hasattr(module, "_StageBackwardMeta"):
        return
    receive = module.PipelineStage._recv_meta

    def receive_or_derive(stage: Any, source: int) -> Any:
        meta = receive(stage, source)
        if source < stage.stage_index or isinstance(meta, module._StageBackwardMeta):
            return meta
        gradients = (
            dataclasses.replace(each, requires_grad=False) if each.requires_grad else None
            for each in meta.forward_metas
        )
        return module._StageBackwardMeta(tuple(gradients))

    module.PipelineStage._recv_meta = receive_or_derive


class _PipelineStep:
    def __init__(self, first: Mark) -> None:
        self.first = self.last = first
        self.forward_passes = 0
        self.autograd_nodes = -1  # How many there had been at the last send.


class Messages:
    def __init__(self, c10d: Any, settings: ProjectionSettings, link: Link) -> None:
        self._c10d = c10d
        self._settings = settings
        self._link = link
        self._stage_size = settings.ranks // settings.pp
        self._sent: dict[str, list[torch.Tensor]] = {}
        self._sent_bytes = 0
        self._last_sent: dict[str, torch.Tensor] = {}
        self._in_object_call = False
        self._step: _PipelineStep | None = None
        self._ended_steps: deque[_PipelineStep | None] = deque()
        around_calls("send", self._send)
        around_calls("recv", self._receive)
        around_calls("broadcast", self._broadcast)
        around_calls("recv_anysource", lambda *_: self._refuse("a message from any rank"))
        for name in ("broadcast_object_list", "scatter_object_list"):
            setattr(c10d, name, self._as_object_call(getattr(c10d, name)))
        after_import("torch.distributed.pipelining.stage", _derive_gradient_shapes)

    def end_step(self, save: bool) -> None:
        if self._settings.pp > 1 and self._step is None:
            self._link.refuse(
                f"pp is {self._settings.pp}, but the program made a step with no pipeline message",
                "pp must be the number of stages that the program itself is set to",
            )
        self._ended_steps.append(self._step)
        self._step = None
        if save and self._settings.pp > 1:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            torch.save(self._sent, self._file_of(self._settings.rank))

    def figures(self) -> dict[str, float]:
        """Of the earliest ended step that has not been asked for."""
        if (step := self._ended_steps.popleft()) is None:
            return {}
        pipeline_ms = step.last.ms_since(step.first)
        return {"pipeline_ms": pipeline_ms, "forward_passes": step.forward_passes}

    def _file_of(self, rank: int) -> str:
        return os.path.join(self._settings.folder, f"sent-by-rank{rank}.pt")

    @functools.cached_property
    def _from_earlier_stages(self) -> dict[str, list[torch.Tensor]]:
        sent: dict[str, list[torch.Tensor]] = {}
        for rank in range(0, self._settings.rank, self._stage_size):
            if os.path.exists(self._file_of(rank)):
                sent.update(torch.load(self._file_of(rank), weights_only=True))
        return sent

    def _keep(self, route: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if _bytes_of(tensor) > LARGEST_KEPT_BYTES or capturing():
            return None
        copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._sent_bytes += _bytes_of(tensor) + 1024
        if self._settings.pp > 1 and self._sent_bytes < MOST_KEPT_BYTES:
            self._sent.setdefault(f"{route} {_kind(tensor)}", []).append(copy)
        return copy

    def _replay(self, route: str, tensor: torch.Tensor) -> bool:
        """The last of its kind stands for all that follow."""
        if queue := self._from_earlier_stages.get(f"{route} {_kind(tensor)}"):
            tensor.copy_(queue.pop(0) if len(queue) > 1 else queue[0])
        return bool(queue)

    def _send(self, group: Any, tensors: Any, index: int, *_: Any) -> None:
        peer = self._c10d.get_global_rank(group, index)
        for tensor in tensors_in(tensors):
            if not _is_integer(tensor):
                self._note_pipeline(peer, tensor, sends=True)
            elif (copy := self._keep(f"{self._settings.rank} to {peer}", tensor)) is not None:
                self._last_sent[_kind(tensor)] = copy

    def _receive(self, group: Any, tensors: Any, index: int, *_: Any) -> None:
        peer = self._c10d.get_global_rank(group, index)
        for tensor in tensors_in(tensors):
            if not _is_integer(tensor):
                self._note_pipeline(peer, tensor, sends=False)
                if not over_nccl(group, tensor):
                    tensor.fill_(0.01)
            elif self._replay(f"{peer} to {self._settings.rank}", tensor):
                pass
            elif _kind(tensor) in self._last_sent:
                tensor.copy_(self._last_sent[_kind(tensor)])
            elif _bytes_of(tensor) > LARGEST_KEPT_BYTES:
                tensor.zero_()
            else:
                self._refuse(f"a tensor of {_kind(tensor)} from rank {peer}")

    def _broadcast(self, group: Any, tensors: Any, options: Any, *_: Any) -> None:
        root = self._c10d.get_global_rank(group, getattr(options, "rootRank", options))
        for tensor in filter(_is_integer, tensors_in(tensors)):
            members = self._c10d.get_process_group_ranks(group)
            route = f"{root} to {len(members)} up to {members[-1]}"
            if root != self._settings.rank:
                if self._replay(route, tensor):
                    continue
                if self._in_object_call:
                    raise _NoAnswerError(root)
                self._link.note(
                    f"rank {root}, which does not run, broadcasts integers; the buffer was left as "
                    "it was, which is wrong if only that rank knows them"
                )
            elif members[-1] >= root + self._stage_size:
                self._keep(route, tensor)

    def _as_object_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*arguments: Any, **named: Any) -> Any:
            self._in_object_call = True
            try:
                return original(*arguments, **named)
            except _NoAnswerError as error:
                objects = arguments[0] if arguments else named.get("object_list", [None])
                if any(item is None for item in objects):  # Else it has the like of its own.
                    self._refuse(f"an object from rank {error}, in {original.__name__}")
                return None
            finally:
                self._in_object_call = False

        return call

    def _note_pipeline(self, peer: int, tensor: torch.Tensor, sends: bool) -> None:
        if capturing() or _inside_model():
            return
        rank, ranks, pp = self._settings.rank, self._settings.ranks, self._settings.pp
        distance = min((peer - rank) % ranks, (rank - peer) % ranks)
        if distance != self._stage_size:
            self._link.refuse(
                f"rank {rank} passes activations to or from rank {peer}, which with pp {pp} is "
                "not in a neighbouring stage",
                f"if the program runs a pipeline, pass --pp {ranks // max(distance, 1)}",
            )
        mark = Mark(tensor.device)
        self._step = self._step or _PipelineStep(mark)
        self._step.last = mark
        # A pass may send several tensors.
        if sends and (nodes := torch._C._autograd._get_sequence_nr()) != self._step.autograd_nodes:
            self._step.autograd_nodes = nodes
            self._step.forward_passes += 1

    def _refuse(self, what: str) -> NoReturn:
        self._link.refuse(
            f"the program waits for {what}, and a projection cannot know its contents",
            "only the first rank of each pipeline stage runs: measure this program on real ranks",
        )


class _NoAnswerError(Exception):
    """Its argument is the rank that alone knows."""
