"""Plain DDP, with the ways of stepping that real stacks have. The argument names one."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

way = sys.argv[1] if len(sys.argv) > 1 else "plain"
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1)))
first, second = (list(layer.parameters()) for layer in model.module)


class Wrapper(torch.optim.SGD):
    def step(self):
        super().step()


optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
optimizers = [optimizer]
if way == "several":
    optimizers = [torch.optim.AdamW(first), Wrapper(second, lr=0.01)]


def backward():
    time.sleep(0.03)
    model(torch.randn(4, 32)).square().mean().backward()


for step in range(4) if way == "short" else itertools.count():
    start = time.perf_counter()
    for _ in range(3):
        backward()
    if way == "in-parts":  # As DeepSpeed does.
        for part in (first, second):
            optimizer.param_groups[0]["params"] = part
            optimizer.step()
            time.sleep(0.02)
    elif way == "by-turns":  # Two tasks' heads, with no parameter in common.
        for parameter in (first, second)[step % 2]:
            parameter.grad = None
        optimizer.step()
    else:
        for each in optimizers:
            each.step()
            backward()  # As between a GAN's two updates.
    model.zero_grad()
    print(f"step {step}: {(time.perf_counter() - start) * 1e3:.3f} ms")
    assert way != "fails-late" or step < 2, "the disk is full"
