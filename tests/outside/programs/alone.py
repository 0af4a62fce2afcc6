"""What a projected rank must be answered. The argument names a function here.

With a GPU it uses NCCL. Without one it uses Gloo, and makes a communicator only for show.
"""

import ctypes
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
dist.init_process_group(
    "cpu:gloo,cuda:nccl" if on_gpu else "gloo", device_id=device if on_gpu else None
)
rank, ranks = dist.get_rank(), dist.get_world_size()
if not on_gpu and sys.argv[1] != "without_nccl":

    class Id(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_char * 128)]

    ctypes.CDLL(None).ncclCommInitRank(ctypes.byref(ctypes.c_void_p()), ranks, Id(), rank)
weight = nn.Parameter(torch.ones(8, device=device))
optimizer = torch.optim.SGD([weight], lr=0.1)


def train(step=lambda: time.sleep(0.01)):
    for _ in itertools.count():
        step()
        weight.sum().backward()
        optimizer.step()
        print("loss: nan")


def check_collectives(group, where, dtype, count, offset):
    size, index = group.size(), group.rank()

    def values(length):
        return (torch.arange(length + offset, device=where) % 3).to(dtype)[offset:]

    def same(left, right):
        assert torch.equal(left, right), (group.size(), where, dtype, count, offset)

    part, whole = values(count), values(count * size)
    for op, factor in ((dist.ReduceOp.SUM, size), (dist.ReduceOp.MAX, 1)):
        dist.all_reduce(result := values(count), op, group)
        same(result, part * factor)
    dist.all_gather_into_tensor(result := values(count * size).fill_(7), part, group)
    same(result, part.repeat(size))
    dist.reduce_scatter_tensor(result := values(count).fill_(7), whole, group=group)
    same(result, whole.chunk(size)[index] * size)
    dist.all_to_all_single(result := values(count * size).fill_(7), whole, group=group)
    same(result, whole)
    dist.broadcast(result := values(count), dist.get_global_rank(group, size - 1), group)
    same(result, part)


def collectives():
    mesh = dist.device_mesh.init_device_mesh(device.type, (ranks // 4, 4))
    host = dist.new_group(backend="gloo")
    assert dist.get_backend(host) == "gloo"
    groups = [(mesh.get_group(0), device), (mesh.get_group(1), device), (dist.group.WORLD, device)]
    for (group, where), dtype, (count, offset) in itertools.product(
        [*groups, (host, "cpu")],
        (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32),
        ((1, 0), (1003, 1), (8192, 0)),
    ):
        check_collectives(group, where, dtype, count, offset)
    if on_gpu:
        for factor in (0.25, torch.tensor([0.25], device=device)):
            dist.all_reduce(result := weight.detach().clone(), dist._make_nccl_premul_sum(factor))
            assert result[0] == ranks / 4, result
    dist.all_gather_object(gathered := [None] * ranks, {"name": "mine"})
    assert gathered == [{"name": "mine"}] * ranks
    dist.barrier()
    dist.monitored_barrier(host)
    store = dist.TCPStore("127.0.0.1", 1, ranks, is_master=True)
    assert store.add("arrived", 1) == ranks
    train()


def all_reduce():
    """Over all ranks, and then within a node."""
    node = dist.new_group(range(8))
    data = torch.zeros(250_000_000, device=device)
    train(
        lambda: (dist.all_reduce(data), dist.all_gather_into_tensor(data, data[:31_250_000], node))
    )


def pipeline():
    """Two stages and four microbatches of 60 ms, whose shapes and settings only the first knows."""
    peer = (rank + ranks // 2) % ranks
    settings = [{"width": 24} if rank == 0 else None]
    dist.broadcast_object_list(settings, src=0)

    def send(tensor):
        dist.send(torch.tensor(tensor.shape, device=device), peer)
        dist.send(tensor.detach(), peer)

    def receive():
        dist.recv(shape := torch.full((2,), -1, device=device), peer)
        dist.recv(tensor := torch.full(shape.tolist(), torch.nan, device=device), peer)
        assert tensor.isfinite().all()
        return tensor

    def step():
        for rows in (3, 5, 7, 9):
            shape = (rows, settings[0]["width"])
            if rank == 0:
                time.sleep(0.02)
                send(weight[0] * torch.ones(shape, device=device))
                assert receive().shape == shape
                time.sleep(0.04)
            else:
                assert (activation := receive()).shape == shape
                time.sleep(0.06)
                send(activation)

    train(step)


def pipelining():
    """PyTorch's own, which learns its shapes from pickled objects."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(nn.Linear(16, 16, device=device), rank, ranks, device)
    schedule = Schedule1F1B(stage, 6, loss_fn=nn.functional.mse_loss)
    data = torch.randn(12, 16, device=device)
    train(lambda: schedule.step(*[data][: rank == 0], target=data if stage.is_last else None))


def unknown_object():
    dist.broadcast_object_list([None], src=1)


def unknown_integers():
    dist.recv(torch.zeros(3, dtype=torch.int64, device=device), 1)


def unknown_key():
    dist.distributed_c10d._get_default_store().get("address of rank 1")


def unknown_call():
    ctypes.CDLL(None).ncclCommShrink()


def without_nccl():
    train()


def seat():
    print(f"rank {rank} of {ranks}, local rank {os.environ['LOCAL_RANK']}")
    dist.all_reduce(weight.detach())
    train()


globals()[sys.argv[1]]()
