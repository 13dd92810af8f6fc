"""Pretraining speed: our trainer beside stock transformers and a large matrix product.

    python benchmarks/train.py [CORPUS] [--sizes tiny,mini,base,long] [--threads 1] [--repeats 7]

Each contender lives in its own process, so that none inherits another's allocator or memory. They
take turns, a few steps at a time, and only one runs at any moment. Without a corpus, it makes up a
text and needs no network.

"Stock" is BertForMaskedLM as transformers' run_mlm example uses it: concatenated full rows, its
collator, clipping and fused AdamW. "Masked-only head" runs its head on the masked positions alone,
and "compiled" also puts the embeddings, each layer and the head through torch.compile. A step is 32
rows of 128 tokens, or 8 at Base size. A ratio is the median of the ratios within each turn.

Utilisation is useful FLOP/s over those of a 2048 x 2048 matrix product. Useful work per token is 6
FLOPs for each weight of the layers, the same for the head on 15% of the tokens, and attention. Peak
memory is the most resident memory, less the idle process, the weights and AdamW's moments.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F
import transformers

import pretrain
from backbones.device import autocast, choose_precision
from backbones.products import product
from data_utils.support import console
from data_utils.support.console import table
from pretrain.planning.plan import Plan
from pretrain.training.setup import set_up

TOKENIZER, VOCABULARY = "google-bert/bert-base-uncased", 30522
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
MIX = {"modes": "mlm,rg,so,tf_idf", "schedule": "continual"}
MIX_TASKS = ("rg", "so", "tf_idf")  # in equal shares, as over a whole `continual` run
WARM_UP_TURNS = 3  # the first compiles, and a heap grows for two more
EndTurn = Callable[[], None]


@dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    width: int
    rows: int
    length: int
    steps: int  # in a turn

    @property
    def turn_tokens(self) -> int:
        return self.steps * self.rows * self.length

    def config(self) -> Any:
        sizes = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.width // 64,
        }
        if self.family == "bert":
            return transformers.BertConfig(**sizes, intermediate_size=4 * self.width)
        specials = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
        inner = self.width * 3 // 2
        return transformers.ModernBertConfig(
            **sizes, **specials, intermediate_size=inner, vocab_size=VOCABULARY
        )

    @property
    def flops_per_token(self) -> float:
        """Of a BERT."""
        layers, width = self.layers, self.width
        return (
            6 * (12 * layers * width**2 + 0.15 * (width**2 + width * VOCABULARY))
            + 12 * layers * width * self.length
        )


SHAPES = {
    "tiny": Shape("bert", 2, 128, 32, 128, steps=2),
    "mini": Shape("bert", 4, 256, 32, 128, steps=1),
    "base": Shape("bert", 12, 768, 8, 128, steps=1),
    "long": Shape("modernbert", 3, 128, 1, 4096, steps=1),
}


def fitted(shape: Shape) -> Shape:
    """On a GPU, a step and a turn that fill it. The long rows get ModernBERT-base."""
    if not GPU:
        return shape
    tokens = 2**15 if torch.cuda.get_device_properties(0).total_memory > 70e9 else 2**13
    if shape.family == "modernbert":
        shape, tokens = replace(shape, layers=22, width=768), tokens // 2
    return replace(shape, rows=tokens // shape.length, steps=12)


@dataclass(frozen=True)
class Job:
    corpus: str
    tokenizer: str
    shape: Shape
    threads: int
    precision: str
    scratch: str

    def settings(self, **more: Any) -> Any:
        shape = self.shape
        more |= {"family": shape.family, "num_layers": shape.layers, "hidden_size": shape.width}
        more |= {"batch_size": shape.rows, "seq_length": shape.length, "precision": self.precision}
        return pretrain.load_settings(
            train_data=self.corpus, tokenizer=self.tokenizer, split=[1], **more
        )


def ours(job: Job, end_turn: EndTurn, tasks: tuple[str, ...] = ("mlm",), **more: Any) -> None:
    """The real `pretrain.train`, with a log line at the end of each turn."""
    console.owns_process = True  # Tune malloc, as the command line does.
    more |= {
        "stages": [{"tasks": dict.fromkeys(tasks, 10**10)}],
        "log_interval": job.shape.turn_tokens,
    }
    save = tempfile.mkdtemp(dir=job.scratch)
    pretrain.train(
        job.settings(save=save, save_iters=10**9, **more), on_log=lambda line: end_turn()
    )


def stock(
    job: Job,
    end_turn: EndTurn,
    masked_only: bool = False,
    compiled: bool = False,
    attention: str = "sdpa",
) -> None:
    """As transformers' run_mlm example: full rows, its collator, clipping and fused AdamW."""
    shape, batcher = job.shape, _batcher(job.settings(train_tokens=1))[1]
    tokens = next(iter(batcher.corpora.values())).store.tokens[: 2**19]
    text = tokens[: len(tokens) // shape.length * shape.length].reshape(-1, shape.length).tolist()
    rows: Any = [{"input_ids": row, "special_tokens_mask": [0] * shape.length} for row in text]
    collator = transformers.DataCollatorForLanguageModeling(
        transformers.AutoTokenizer.from_pretrained(job.tokenizer)
    )
    options: dict[str, Any] = (
        {"num_workers": 2, "pin_memory": True, "persistent_workers": True} if GPU else {}
    )
    loader = torch.utils.data.DataLoader(
        rows, shape.rows, True, collate_fn=collator, drop_last=True, **options
    )
    auto_class = transformers.AutoModelForMaskedLM
    model = auto_class.from_config(shape.config(), attn_implementation=attention).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    trunk, is_bert = model.base_model, shape.family == "bert"

    def head_loss(states: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(
            model.cls(states) if is_bert else model.decoder(model.head(states)), labels
        )

    if compiled:  # layer by layer, which compiles once for all of them
        for part in (trunk.embeddings, *(trunk.encoder.layer if is_bert else trunk.layers)):
            part.compile()
    loss_of = torch.compile(head_loss, dynamic=True) if compiled else head_loss
    batches = (batch for _ in count() for batch in loader)
    for done, batch in enumerate(batches, 1):
        batch = {name: values.to(DEVICE, non_blocking=True) for name, values in batch.items()}
        with autocast(DEVICE, job.precision):
            if masked_only:
                masked = (labels := batch.pop("labels")) != -100
                loss = loss_of(trunk(**batch)[0][masked], labels[masked])
            else:
                loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if done % shape.steps == 0:
            end_turn()


def _batcher(settings: Any) -> tuple[Plan, Any]:
    run = set_up(settings)
    return run.plan, run.data.batcher


def contenders(size: str, job: Job) -> dict[str, tuple[Job, Callable[[Job, EndTurn], None]]]:
    found: dict[str, Callable[[Job, EndTurn], None]] = {"stock": stock}
    found["masked-only head"] = partial(stock, masked_only=True)
    if size != "long":
        found["masked-only head, compiled"] = partial(stock, masked_only=True, compiled=True)
    if GPU and transformers.utils.is_flash_attn_2_available():
        found["stock, flash-attn"] = partial(stock, attention="flash_attention_2")
    found["ours"] = ours
    if size == "long":
        found["ours, dense attention"] = partial(ours, attention="dense")
    elif GPU:
        found["ours, compiled"] = partial(ours, compile=True)
    jobs = {name: (job, work) for name, work in found.items()}
    if size == "mini" and job.threads == 1:
        jobs["ours, lower half frozen"] = job, partial(ours, freeze_layers=job.shape.layers // 2)
        longer = replace(job, shape=replace(job.shape, steps=job.shape.steps * len(MIX_TASKS)))
        jobs["ours, four tasks"] = longer, partial(ours, tasks=MIX_TASKS)
    return jobs


def serve(pipe: Connection, job: Job, work: Callable[[Job, EndTurn], None]) -> None:
    """Take a turn when asked. Answer with tokens/s, and the peak memory beyond the model's."""
    torch.set_num_threads(job.threads)
    with torch.device("meta"):
        kept = (
            3
            * 4
            * transformers.AutoModelForMaskedLM.from_config(job.shape.config()).num_parameters()
        )
    idle = psutil.Process().memory_info().rss
    pipe.recv()
    began = time.perf_counter()

    def end_turn() -> None:
        nonlocal began
        if GPU:
            torch.cuda.synchronize()
        speed = job.shape.turn_tokens / (time.perf_counter() - began)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        torch.cuda.empty_cache()  # the others need the room
        pipe.send((speed, (torch.cuda.max_memory_allocated() if GPU else resident - idle) - kept))
        pipe.recv()
        began = time.perf_counter()

    work(job, end_turn)


def matrix_product_rate(precision: str) -> float:
    """FLOP/s of a large matrix product through the fastest kernel that any contender uses."""
    size = 8192 if GPU else 2048
    matrix = torch.randn(
        size, size, device=DEVICE, dtype=torch.bfloat16 if precision == "bf16" else None
    )
    times = []
    for _ in range(3):
        began = time.perf_counter()
        float(product(matrix, matrix)[0, 0])
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def race(size: str, job: Job, repeats: int) -> list[list[str]]:
    pipes: dict[str, Connection] = {}
    processes, context = [], multiprocessing.get_context("spawn")

    def alternating_steps() -> dict[str, tuple[float, float]]:
        found = {}
        for name, pipe in list(pipes.items()):
            try:
                pipe.send(None)
                found[name] = pipe.recv()
            except (EOFError, OSError):
                print(f"{size}: '{name}' failed, with the error above, and is left out")
                del pipes[name]
        return found

    try:
        for name, contender in contenders(size, job).items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(theirs, *contender)))
            processes[-1].start()
            theirs.close()
        for _ in range(WARM_UP_TURNS):
            alternating_steps()
        rounds = [(alternating_steps(), matrix_product_rate(job.precision)) for _ in range(repeats)]
    finally:
        for process in processes:
            for child in (
                psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
            ):
                child.kill()
            process.kill()
            process.join()
    limit = statistics.median(rate for _, rate in rounds)
    print(f"matrix product beside {size}: {limit / 1e9:,.0f} GFLOP/s")
    speeds = {name: statistics.median(found[name][0] for found, _ in rounds) for name in pipes}

    def ratio(name: str, peer: str) -> str:
        """Within each round, so that a machine's drift cancels."""
        return f"{statistics.median(found[name][0] / found[peer][0] for found, _ in rounds):.2f}x"

    peers = ("stock", "masked-only head", "masked-only head, compiled")
    return [
        [
            *(
                size,
                name,
                f"{speed:,.0f}",
                *(ratio(name, peer) if peer in pipes else "" for peer in peers),
            ),
            f"{speed * job.shape.flops_per_token / limit:.0%}"
            if size != "long" and "frozen" not in name
            else "",
            f"{rounds[-1][0][name][1] / 1e6:,.0f}",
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
        rates.append(
            len(numbers) * job.shape.rows * job.shape.length / (time.perf_counter() - began)
        )
    return statistics.median(rates)


def make_up_text(folder: Path) -> tuple[str, str]:
    """A corpus of long and short documents, and a tokenizer of BERT's size for it."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."]
    words += [f"w{number}" for number in range(VOCABULARY - len(words))]
    transformers.BertTokenizer(
        vocab={word: place for place, word in enumerate(words)}
    ).save_pretrained(folder / "words")
    rng = np.random.default_rng(0)
    with (folder / "text.txt").open("w") as text:
        for sentences in rng.integers(5, 300, 300):
            for sentence in rng.zipf(1.2, (sentences, 20)) % (VOCABULARY - 6):
                print(*(f"w{word}" for word in sentence), ".", file=text)
            print(file=text)
    return str(folder / "text.txt"), str(folder / "words")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--sizes", default=",".join(SHAPES))
    parser.add_argument("--threads", type=int, default=1, help="0 for all cores")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    options = parser.parse_args()
    threads = options.threads or psutil.cpu_count(logical=False) or 1
    precision = choose_precision(options.precision, DEVICE, scales_loss=False)
    torch.set_num_threads(threads)
    device = torch.cuda.get_device_name() if GPU else f"CPU, {threads} thread(s)"
    print(
        f"{device}; {precision}; torch {torch.__version__}; transformers {transformers.__version__}"
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        corpus, tokenizer = (
            (options.corpus, TOKENIZER) if options.corpus else make_up_text(Path(folder))
        )
        job = Job(corpus, tokenizer, SHAPES["tiny"], threads, precision, folder)
        for name, schedule in (("MLM", {}), ("the four-task mix", MIX)):
            rate = batch_building_rate(job, 3, **schedule)
            print(f"building batches for {name}: {rate:,.0f} tokens/s")
        for size in options.sizes.split(","):
            rows += race(size, replace(job, shape=fitted(SHAPES[size])), options.repeats)
    ratios = ["over stock", "over masked-only", "over compiled"]
    print(table(["size", "trainer", "tokens/s", *ratios, "utilisation", "peak MB"], rows, left=2))


if __name__ == "__main__":
    main()
