"""Training on pairs, and encoding: our speed beside sentence-transformers' in the same process.

    python benchmarks/search_speed.py BEIR_FOLDER/corpus.jsonl --model MODEL [--rows 16] [--steps 8]

The pairs are titles with their texts. Both sides get the same model, dropout, loss and number of
pairs in a step. Speeds count the tokens of the texts, and no padding. The first step is not timed.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

import pretrain
from backbones.embedder import Embedder
from backbones.folders import find_model
from data_utils.support.console import table
from pretrain.commands.setup import set_up
from pretrain.training.distributed import World

ROW = 512  # Both sides cut a text at about this length.


def train_ours(options: argparse.Namespace) -> tuple[float, int]:
    """Returns the tokens a second, and the mean number of pairs in a step."""
    corpus = str(options.corpus)
    shape: dict = {"batch_size": options.rows, "seq_length": ROW, "train_tokens": "1M"}
    task: dict = {"modes": "pairs", "always_mlm": False, "pairs_data": corpus}
    world = World()
    settings = pretrain.load_settings(init=options.model, train_data=corpus, **shape, **task)
    run = set_up(settings, world=world)
    engine, batcher = run.engine(world), run.data.batcher
    results, times = [], []
    for step in map(run.plan.step, range(1 + options.steps)):
        shares = batcher.micro_batches(step, 1)
        results.append(engine.train(step, batcher.batches(step, 0, 1), shares))
        assert not results[-1].not_finite
        times.append(time.perf_counter())
    tokens = sum(result.real_tokens for result in results[1:])
    pairs = np.mean([result.targets["pairs"] for result in results])
    return tokens / (times[-1] - times[0]), round(pairs)


def train_theirs(options: argparse.Namespace, records: list[dict[str, str]], pairs: int) -> float:
    model = SentenceTransformer(options.model)
    model.max_seq_length = ROW
    tokens, times = [], []

    class CountingLoss(MultipleNegativesRankingLoss):
        def forward(self, features: Any, labels: Any) -> Any:
            tokens.append(sum(int(side["attention_mask"].sum()) for side in features))
            return super().forward(features, labels)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    rows = [{"anchor": one["title"], "positive": one["text"]} for one in records]
    with tempfile.TemporaryDirectory() as folder:
        arguments = SentenceTransformerTrainingArguments(
            folder,
            per_device_train_batch_size=pairs,
            max_steps=1 + options.steps,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data, loss = Dataset.from_list(rows), CountingLoss(model)
        SentenceTransformerTrainer(model, arguments, data, loss=loss, callbacks=[Clock()]).train()
    return sum(tokens[1:]) / (times[-1] - times[0])


def encoding_speeds(model: str, texts: list[str]) -> list[float]:
    """Returns our texts a second and theirs: the better of two turns each."""
    stock = SentenceTransformer(model)
    ours = Embedder(find_model(model, None), stock.device)
    encoders: list[Callable[[list[str]], Any]] = [ours.encode, stock.encode]
    speeds, vectors = [], []
    for encode in encoders * 2:
        began = time.perf_counter()
        vectors.append(encode(texts))
        speeds.append(len(texts) / (time.perf_counter() - began))
    np.testing.assert_allclose(vectors[0], vectors[1], atol=1e-4)
    return [max(speeds[0::2]), max(speeds[1::2])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rows", type=int, default=16, help="in our step")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--texts", type=int, default=500, help="to encode")
    options = parser.parse_args()
    lines = options.corpus.read_text(encoding="utf-8").splitlines()
    records = [record for record in map(json.loads, lines) if record["title"] and record["text"]]
    ours, pairs = train_ours(options)
    speeds = {
        f"Training, {pairs} pairs a step: tokens/s": [ours, train_theirs(options, records, pairs)],
        "Encoding: texts/s": encoding_speeds(
            options.model, [record["text"] for record in records[: options.texts]]
        ),
    }
    rows = [[name, f"{a:,.0f}", f"{b:,.0f}", f"{a / b:.2f}"] for name, (a, b) in speeds.items()]
    print(table([options.model, "Ours", "sentence-transformers", "Ratio"], rows))


if __name__ == "__main__":
    main()
