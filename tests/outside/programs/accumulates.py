"""Takes a microbatch size, and how many microbatches to accumulate. Larger ones are cheaper."""

import sys
import time

import torch
from torch.utils.checkpoint import checkpoint

size, count = map(int, sys.argv[1:3])
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    for _ in range(count):
        inputs = torch.ones(size, 4, requires_grad=True)
        checkpoint(model, inputs, use_reentrant=True).sum().backward()
        time.sleep(0.02 + 0.005 * size)
    optimizer.step()
    time.sleep(0.03)  # An update takes time too, so accumulating is cheaper as well.
