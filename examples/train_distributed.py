"""Trains a small model on several ranks over gloo, and marks its steps.

marey run -- torchrun --nproc-per-node 2 examples/train_distributed.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import marey


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(10):
        inputs = torch.randn(128, 64)
        with marey.span("forward", rows=len(inputs)):
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        marey.counter("loss", loss.item())
        marey.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
