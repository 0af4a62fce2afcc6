"""Process groups that are made without their other members, in a projected program.

As in the stand-in for NCCL, every peer is taken to hold what this rank holds.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._C._distributed_c10d import ProcessGroup, ReduceOp, Store

if TYPE_CHECKING:
    from .projection import Projection

    Action = Callable[..., None]  # Python 3.8 could not evaluate it.

NCCL_ID = b"parorch".ljust(128, b"\0")  # As the stand-in makes it.


class AnsweringStore(Store):  # type: ignore[misc]
    """A store at whose barriers all have arrived. That of a group knows the group's ranks."""

    def __init__(self, projection: Projection, ranks: Sequence[int]) -> None:
        super().__init__()
        self._projection = projection
        self._ranks = ranks
        self._values: dict[str, bytes] = {}
        self._counts: dict[str, int] = {}
        stores.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
        if self._is_nccl_id(key) and self._values[key] != NCCL_ID:
            self._projection.link.refuse(
                "this PyTorch has NCCL linked in, so the stand-in cannot take its place",
                "use a build that loads libnccl.so, such as those on PyPI",
            )

    def get(self, key: str) -> bytes:
        if self._is_nccl_id(key):
            return NCCL_ID
        if key not in self._values:
            self._projection.link.refuse(
                f'the program waits for another rank to put "{key}" into the store',
                "no other rank runs in a projection: measure this program on real ranks",
            )
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        self._counts[key] = self._counts.get(key, 0) + amount * len(self._ranks)
        self._values[key] = str(self._counts[key]).encode()
        return self._counts[key]

    def compare_set(self, key: str, expected: str, desired: str) -> bytes:
        if self._values.get(key, b"") == expected.encode():
            self.set(key, desired)
        return self._values.get(key, expected.encode())

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, *_: Any) -> None:
        pass

    def clone(self) -> AnsweringStore:
        return self

    def _is_nccl_id(self, key: str) -> bool:
        """PyTorch passes it through the store just before it makes a communicator."""
        found = re.search(r"/cuda/+(?:(\d+):(\d+)|\d+|UniqueNCCLID.*)$", key)
        if found is not None:
            pair = [self._ranks[int(index)] for index in found.groups() if index]
            self._projection.announce_group(pair or self._ranks)
        return found is not None


# PyTorch holds only the C++ half of a store that is written in Python.
stores: list[AnsweringStore] = []


def replace_groups(c10d: Any, projection: Projection) -> None:
    settings = projection.settings
    world = range(settings.ranks)
    make_group = c10d._new_process_group_helper

    def rendezvous(_url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Any:
        rank = settings.rank if rank < 0 else rank
        yield AnsweringStore(projection, world), rank, max(world_size, 0) or settings.ranks

    def new_group_helper(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(make_group).bind(*arguments, **named).arguments
        ranks, backend = call["global_ranks_in_group"], call["backend"]
        seat = (call["group_rank"], call["group_size"])
        if not ranks and seat != (settings.rank, settings.ranks):
            projection.link.refuse(
                f"the program joins as rank {seat[0]} of {seat[1]}, and is projected as rank "
                f"{settings.rank} of {settings.ranks}",
                "it must take its place from RANK and WORLD_SIZE, as under torchrun",
            )
        trains_over_gloo = not ranks and backend == "gloo" and torch.cuda.is_available()
        if trains_over_gloo or "mpi" in backend or "ucc" in backend:
            projection.link.refuse(
                f"the program uses the backend {backend}",
                "a projection models NCCL, and answers Gloo only beside it",
            )
        call["store"] = AnsweringStore(projection, ranks or world)
        call["backend"] = _without_gloo(c10d, backend)
        group, store = make_group(**call)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (backend, store)
        return group, store

    def split_group(parent_pg: Any = None, split_ranks: Any = None, **named: Any) -> Any:
        members = c10d.get_process_group_ranks(parent_pg or c10d._get_default_group())
        for split in split_ranks:
            if settings.rank in (ranks := [members[index] for index in split]):
                kept = {"timeout", "pg_options", "group_desc"} & named.keys()
                return c10d.new_group(ranks, **{name: named[name] for name in kept})
        return None

    class TCPStore(AnsweringStore):
        def __init__(self, host_name: str = "", port: int = 0, *_: Any, **__: Any) -> None:
            super().__init__(projection, world)
            self.host, self.port = host_name, port

    c10d.rendezvous = rendezvous
    c10d._new_process_group_helper = new_group_helper
    # ncclCommSplit is not told the new group's ranks, so every group is made by itself.
    c10d._get_split_source = lambda _: None
    c10d.split_group = split_group
    c10d.monitored_barrier = lambda *_, **__: None
    sys.modules["torch.distributed"].TCPStore = TCPStore  # type: ignore[attr-defined]
    _answer_on_the_host()


def _without_gloo(c10d: Any, backend: str) -> Any:
    """The same backends, with one that returns at once in Gloo's place."""
    devices = c10d.BackendConfig(backend).get_device_backend_map()
    if "gloo" not in devices.values():
        return backend
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (it registers "fake")

    if len(set(devices.values())) == 1:
        return c10d.Backend("fake")
    return ",".join(f"{device}:{name}" for device, name in devices.items()).replace("gloo", "fake")


def tensors_in(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    return [tensor for part in nested for tensor in tensors_in(part)]


def around_calls(method: str, before: Action | None = None, after: Action | None = None) -> None:
    """Runs the actions with the arguments of every call of that method of a process group."""
    original = getattr(ProcessGroup, method)

    def call(*arguments: Any, **named: Any) -> Any:
        with torch.no_grad():
            if before:
                before(*arguments, *named.values())
            work = original(*arguments, **named)
            if after:
                after(*arguments, *named.values())
        return work

    setattr(ProcessGroup, method, call)


def _answer_on_the_host() -> None:
    """Gives the collectives that Gloo would have carried their results."""

    def scale(group: Any, tensors: Any, options: Any = None, *_: Any) -> None:
        if options is None or getattr(options, "reduceOp", options) == ReduceOp.SUM:
            for tensor in tensors_in(tensors):
                if tensor.dtype != torch.bool:
                    tensor.mul_(group.size())

    def copy(outputs: Any, values: torch.Tensor) -> None:
        start = 0
        for output in tensors_in(outputs):
            output.copy_(values[start : start + output.numel()].view(output.shape))
            start += output.numel()

    def flat(inputs: Any) -> torch.Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors_in(inputs)])

    def gather(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
        copy(outputs, flat(inputs).repeat(group.size()))

    def mirror(_group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
        copy(outputs, flat(inputs))

    def scatter(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
        if tensors_in(inputs):
            copy(outputs, flat(inputs).chunk(group.size())[group.rank()])

    def reduce_scatter(group: Any, outputs: Any, inputs: Any, options: Any = None) -> None:
        scatter(group, outputs, inputs)
        scale(group, outputs, options)

    def without_nccl(action: Action) -> Action:
        def act(group: Any, outputs: Any, *rest: Any) -> None:
            if (tensors := tensors_in(outputs)) and not over_nccl(group, tensors[0]):
                action(group, outputs, *rest)

        return act

    for action, methods in (
        (scale, ("allreduce", "allreduce_coalesced", "reduce")),
        (gather, ("allgather", "_allgather_base", "all_gather_single", "gather")),
        (mirror, ("alltoall", "alltoall_base", "all_to_all_single")),
        (scatter, ("scatter",)),
        (reduce_scatter, ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single")),
    ):
        for method in methods:
            if hasattr(ProcessGroup, method):
                around_calls(method, after=without_nccl(action))


def over_nccl(group: Any, tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and "nccl" in group._get_backend(tensor.device).name().lower())
