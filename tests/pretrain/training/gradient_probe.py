"""Each rank of test_gradients.py runs this, and saves its gradients for each micro-batch size."""

import json
import sys
from pathlib import Path

import torch

from kit import Rig
from pretrain.training.distributed import World

MICRO_BATCHES = (None, 4, 1)


def probe(values, world):
    rig = Rig.of(**values)
    engine, found = rig.engine(world), []
    for number in range(rig.plan.steps):
        result = engine.gradients(*rig.work(number, world.rank, world.size))
        gradients = {
            name: p.grad.clone()
            for name, p in engine.model.named_parameters()
            if p.grad is not None
        }
        found.append(
            {
                "gradients": gradients,
                "losses": result.losses,
                "targets": result.targets,
                "norm": result.grad_norm,
            }
        )
        engine.model.zero_grad()
    return found


def updates(values, world):
    """What three steps of Muon add to the layers' matrices."""
    rig = Rig.of(**values, optimizer="muon")
    engine = rig.engine(world)
    weights = {
        name: p
        for name, p in engine.model.named_parameters()
        if name in engine.model.layer_matrices()
    }
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    for number in range(3):
        engine.train(*rig.work(number, world.rank, world.size))
    return {name: weight.detach() - before[name] for name, weight in weights.items()}


if __name__ == "__main__":
    values, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    with World().joined() as world:
        for size in MICRO_BATCHES:
            torch.save(
                probe(values | {"micro_batch_size": size}, world),
                folder / f"{world.rank}-{size}.pt",
            )
        torch.save(updates(values, world), folder / f"{world.rank}.muon")
