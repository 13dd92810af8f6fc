"""Pretraining speed: our trainer beside stock transformers and a large matrix product, on the same text and shapes.

    python benchmarks/train.py CORPUS [--sizes tiny,mini,base] [--threads 1] [--repeats 11]

Each contender lives in its own process, so that none inherits another's allocator or memory. They take turns, a few
steps at a time, and only one runs at any moment.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F
import transformers

import pretrain
from data_utils.support.console import table
from pretrain.batching.corpora import load_data
from pretrain.planning.plan import Plan
from pretrain.training.start import Origin

TOKENIZER, VOCABULARY, LENGTH = "google-bert/bert-base-uncased", 30522, 128
SIZES = {"tiny": (2, 128, 32), "mini": (4, 256, 32), "base": (12, 768, 8)}  # layers, width, rows a step on a CPU
GPU = torch.cuda.is_available()
GPU_ROWS = 256
MIX = {"modes": "mlm,rg,so,tf_idf", "schedule": "continual"}
MIX_SHARES = {"rg": 1, "so": 1, "tf_idf": 1}  # as over a whole `continual` run; a turn of three steps has one of each
Tick = Callable[[], None]  # called after each step


@dataclass(frozen=True)
class Job:
    corpus: str
    layers: int
    width: int
    rows: int
    threads: int
    steps: int  # in a turn

    def settings(self, **more: Any) -> Any:
        more |= {"num_layers": self.layers, "hidden_size": self.width, "batch_size": self.rows, "seq_length": LENGTH}
        return pretrain.load_settings(train_data=self.corpus, tokenizer=TOKENIZER, split=[1], **more)

    def config(self) -> Any:
        heads = {"num_attention_heads": self.width // 64, "intermediate_size": 4 * self.width}
        return transformers.BertConfig(num_hidden_layers=self.layers, hidden_size=self.width, **heads)

    @property
    def flops_per_token(self) -> float:
        layers, width = self.layers, self.width
        return 6 * (12 * layers * width**2 + 0.15 * (width**2 + width * VOCABULARY)) + 12 * layers * width * LENGTH


def ours(job: Job, tick: Tick, save: str, tasks: dict[str, int], compiled: bool = False) -> None:
    """The real `pretrain.train`, logging every step; each log line is a tick."""

    class Ticker(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tick()

    logging.getLogger("pretrain.training.monitor").addHandler(Ticker())
    logging.getLogger("pretrain.training.monitor").setLevel(logging.INFO)
    stages = [{"tasks": {name: share * 10**10 for name, share in tasks.items()}}]
    pretrain.train(job.settings(stages=stages, save=save, log_interval=1, save_iters=10**9, compile=compiled))


def stock(job: Job, tick: Tick, save: str, masked_only: bool, compiled: bool = False) -> None:
    """As transformers' run_mlm example: concatenated full rows, its collator, clipping and fused AdamW."""
    device = torch.device("cuda" if GPU else "cpu")
    batcher = _batcher(job.settings(train_tokens=1))[1]
    tokens = next(iter(batcher.corpora.values())).store.tokens[: 4096 * LENGTH]
    rows: Any = [{"input_ids": row, "special_tokens_mask": [0] * LENGTH} for row in _rows(tokens)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(batcher.vocabulary.tokenizer.path)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    loader = torch.utils.data.DataLoader(
        rows, job.rows, True, collate_fn=collator, drop_last=True, num_workers=2 * GPU, pin_memory=GPU
    )
    model = transformers.BertForMaskedLM(job.config()).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if compiled:
        (model.bert if masked_only else model).compile()
    while True:
        for batch in loader:
            batch = batch.to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=GPU):
                if masked_only:
                    masked = (labels := batch.pop("labels")) != -100
                    loss = F.cross_entropy(model.cls(model.bert(**batch)[0][masked]), labels[masked])
                else:
                    loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            tick()


def _rows(tokens: np.ndarray) -> list[list[int]]:
    return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH).tolist()


def _batcher(settings: Any) -> tuple[Plan, Any]:
    plan = Plan(settings)
    return plan, load_data(settings, plan, Origin.find(settings, plan).tokenizer).batcher


def serve(pipe: Connection, job: Job, save: str, work: Callable[..., None], options: dict[str, Any]) -> None:
    """Take a turn whenever asked, and answer with its seconds and the peak memory above weights and optimiser."""
    torch.set_num_threads(job.threads)
    with torch.device("meta"):
        kept = 3 * 4 * transformers.BertForMaskedLM(job.config()).num_parameters()
    idle, done, began = psutil.Process().memory_info().rss, 0, time.perf_counter()

    def tick() -> None:
        nonlocal done, began
        if (done := done + 1) % job.steps:
            return
        if GPU:
            torch.cuda.synchronize()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send((time.perf_counter() - began, (torch.cuda.max_memory_allocated() if GPU else resident - idle) - kept))
        if pipe.recv() == "stop":
            sys.exit()
        began = time.perf_counter()

    work(job, tick, save, **options)


def matrix_product_rate() -> float:
    """FLOP/s of a large matrix product, in the precision that training uses."""
    size = 8192 if GPU else 2048
    matrix = torch.randn(size, size, device="cuda" if GPU else "cpu", dtype=torch.bfloat16 if GPU else None)
    times = []
    for _ in range(3):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def race(size: str, job: Job, repeats: int, save: str) -> list[list[str]]:
    contenders: dict[str, tuple[Callable[..., None], dict[str, Any]]] = {
        "stock": (stock, {"masked_only": False}),
        "masked-only head": (stock, {"masked_only": True}),
        "ours": (ours, {"tasks": {"mlm": 1}}),
    }
    if GPU:
        contenders |= {
            f"{name}, compiled": (work, more | {"compiled": True}) for name, (work, more) in contenders.items()
        }
    if size == "mini":
        contenders["ours, four tasks"] = (ours, {"tasks": MIX_SHARES})
    pipes: dict[str, Connection] = {}
    processes, context = [], multiprocessing.get_context("spawn")

    def turn(name: str) -> tuple[float, float]:
        pipes[name].send(None)
        seconds, peak = pipes[name].recv()
        return job.steps * job.rows * LENGTH / seconds, peak

    try:
        for number, (name, contender) in enumerate(contenders.items()):
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(theirs, job, f"{save}/{size}{number}", *contender)))
            processes[-1].start()
            theirs.close()
            pipes[name].recv()  # the first turn warms up
        rounds = [({name: turn(name) for name in contenders}, matrix_product_rate()) for _ in range(repeats)]
        peaks = {name: peak for name, (_, peak) in rounds[-1][0].items()}
        if size == "mini":
            later = [turn("ours") for _ in range(9 * (repeats + 1))][-1][1]
            print(
                f"ours at mini: peak {peaks['ours'] / 1e6:.0f} MB, and {later / 1e6:.0f} MB after ten times the steps"
            )
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send("stop")
            process.join()
    finally:
        for process in processes:
            process.kill()
    limit = statistics.median(rate for _, rate in rounds)
    print(f"matrix product beside {size}: {limit / 1e9:,.0f} GFLOP/s")
    speeds = {name: statistics.median(turns[name][0] for turns, _ in rounds) for name in contenders}
    fastest_peer = max(speed for name, speed in speeds.items() if not name.startswith("ours"))
    return [
        [
            *(size, name, f"{speed:,.0f}", f"{speed / speeds['stock']:.2f}x", f"{speed / fastest_peer:.2f}x"),
            *(f"{speed * job.flops_per_token / limit:.0%}", f"{peaks[name] / 1e6:,.0f}"),
        ]
        for name, speed in speeds.items()
    ]


def batch_building_rate(job: Job, repeats: int, **schedule: Any) -> float:
    """Tokens/s of one core that only builds batches, over steps drawn evenly from a whole run."""
    plan, batcher = _batcher(job.settings(train_tokens="100M", **schedule))
    rates = []
    for repeat in range(repeats):
        numbers, began = range(repeat, plan.steps, plan.steps // 101), time.perf_counter()
        for number in numbers:
            batcher.batches(plan.step(number), 0, 1)
        rates.append(len(numbers) * job.rows * LENGTH / (time.perf_counter() - began))
    return statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--sizes", default=",".join(SIZES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    device = torch.cuda.get_device_name() if GPU else f"CPU, {options.threads} thread(s)"
    print(f"{device}; torch {torch.__version__}; transformers {transformers.__version__}")

    builder = Job(options.corpus, *SIZES["tiny"], threads=1, steps=1)
    for name, schedule in (("MLM", {}), ("the four-task mix", MIX)):
        print(f"building batches for {name}: {batch_building_rate(builder, options.repeats, **schedule):,.0f} tokens/s")
    rows = []
    for size in options.sizes.split(","):
        layers, width, cpu_rows = SIZES[size]
        steps = 30 if GPU else {"tiny": 2, "mini": 3, "base": 1}[size]
        job = Job(options.corpus, layers, width, GPU_ROWS if GPU else cpu_rows, options.threads, steps)
        with tempfile.TemporaryDirectory() as save:
            rows += race(size, job, options.repeats, save)
    print(
        table(["size", "trainer", "tokens/s", "over stock", "over best peer", "utilisation", "peak MB"], rows, left=2)
    )


if __name__ == "__main__":
    main()
