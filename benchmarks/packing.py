"""What packing gains each family: a pass on packed rows against one on padded examples.

    python benchmarks/packing.py [--width 256] [--repeats 3]

A pass is forward and backward with MLM's loss, on 8 rows of 128 tokens in a model of two layers.
The figures are the padded pass's best time over the packed one's.
"""

import argparse
import copy
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM

from backbones.backbone import Backbone, BackboneOptions, Packed, Stock
from backbones.configs import new_config
from backbones.families import FAMILIES
from backbones.pretrained import from_config
from data_utils.support.console import table

SHAPE = (8, 128)
EXAMPLES_IN_A_ROW = (1.3, 5)
TOKENIZER: Any = SimpleNamespace(size=2000, cls_id=0, pad_id=1, sep_id=2)


def packed_rows(examples_in_a_row: float) -> list[Tensor]:
    """A backbone's first five arguments. Every seventh token is read."""
    columns = torch.arange(SHAPE[1])
    starts = (torch.rand(SHAPE) < (examples_in_a_row - 1) / SHAPE[1]) | (columns == 0)
    positions = columns - (columns * starts).cummax(1).values
    ids = torch.randint(5, TOKENIZER.size, SHAPE)
    return [
        ids,
        torch.zeros_like(ids),
        positions,
        starts.cumsum(1),
        torch.arange(0, ids.numel(), 7),
    ]


def seconds(encoder: Backbone, rows: list[Tensor]) -> float:
    began = time.perf_counter()
    encoder.mlm_loss(encoder(*rows), rows[0].flatten()[rows[-1]]).backward()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    batches = list(map(packed_rows, EXAMPLES_IN_A_ROW))
    sizes = {"num_hidden_layers": 2, "hidden_size": options.width}
    lines = []
    for family in FAMILIES:
        config = new_config(family, None, sizes, TOKENIZER, SHAPE[1])
        model = from_config(AutoModelForMaskedLM, config)
        pair = [kind(copy.deepcopy(model), BackboneOptions()).train() for kind in (Packed, Stock)]
        ratios = []
        for rows in batches:
            turns = [list(map(partial(seconds, rows=rows), pair)) for _ in range(options.repeats)]
            packed, padded = map(min, zip(*turns, strict=True))
            ratios.append(f"{padded / packed:.2f}")
        lines.append([family, *ratios])
    print(table(["family", *(f"{count} examples a row" for count in EXAMPLES_IN_A_ROW)], lines))


if __name__ == "__main__":
    main()
