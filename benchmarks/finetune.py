"""Fine-tuning speed: the harness against a plain transformers loop with dynamic padding.

    python benchmarks/finetune.py --data-dir glue_data

Both sides load the model, tokenise the same sample of a task's training set once, and train on it
for one epoch with dropout, clipping and fused AdamW. They take turns, and medians are compared.
"""

import argparse
import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from backbones.device import choose_device
from backbones.kinds import kind_of
from backbones.model_folder import ModelFolder
from data_utils.labelled.scored_task import ScoredTask
from data_utils.labelled.splits import Split
from data_utils.support import console
from data_utils.support.console import run_command, table
from glue_eval.config import GlueSettings, load_settings
from glue_eval.finetuning.loop import finetune
from glue_eval.finetuning.models import ModelUnderTest
from glue_eval.reading.data import load_data

LR, BATCH_SIZE = 3e-4, 32


def plain_loop(
    folder: Path, task: ScoredTask, split: Split, settings: GlueSettings, device: torch.device
) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    classifier = transformers.AutoModelForSequenceClassification
    model = (
        classifier.from_pretrained(folder, num_labels=len(task.classes or "1")).to(device).train()
    )
    encoded = tokenizer(
        *map(list, zip(*split.texts, strict=True)),
        truncation=True,
        max_length=settings.max_seq_length,
    )
    rows = [
        {key: encoded[key][n] for key in encoded} | {"labels": label}
        for n, label in enumerate(split.labels)
    ]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    loader = torch.utils.data.DataLoader(rows, BATCH_SIZE, shuffle=True, collate_fn=collate)  # type: ignore[arg-type,var-annotated]
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, len(loader) // 10, len(loader)
    )
    for batch in loader:
        model(**batch.to(device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def harness(
    folder: Path, task: ScoredTask, split: Split, settings: GlueSettings, device: torch.device
) -> None:
    candidate = ModelUnderTest(folder, settings.max_seq_length)
    kind = kind_of(task)
    finetune(
        candidate.for_task(kind, dropout=None).to(device),
        kind,
        kind.encode(split.texts, candidate.tokenization),
        split.labels,
        settings,
        lr=LR,
        batch_size=BATCH_SIZE,
        seed=1,
        validate=lambda: (None, None),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", help="the GLUE files (default: from the hub)")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--tasks", default="mrpc,stsb,rte")
    parser.add_argument(
        "--rows", type=int, default=640, help="training examples sampled from each task"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--cpu-time", action="store_true", help="count CPU time, which a busy machine disturbs less"
    )
    flags = parser.parse_args()
    clock: Callable[[], float] = time.process_time if flags.cpu_time else time.perf_counter

    torch.set_num_threads(flags.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    settings = load_settings(
        data_dir=flags.data_dir,
        tasks=flags.tasks,
        max_epochs=1,
        max_seq_length=128,
        precision="fp32",
    )
    folder, device = ModelFolder.open(flags.model).path, choose_device("auto", 0)

    rows = []
    for data in load_data(settings).values():
        assert data.train
        chosen = random.Random(0).sample(range(data.train_rows), min(flags.rows, data.train_rows))
        sample = Split(
            [], [data.train.texts[n] for n in chosen], [data.train.labels[n] for n in chosen]
        )
        warm_up = Split([], sample.texts[:BATCH_SIZE], sample.labels[:BATCH_SIZE])
        seconds: dict[object, list[float]] = {harness: [], plain_loop: []}
        for split in [warm_up] + [sample] * flags.repeats:
            for side in (harness, plain_loop):
                began = clock()
                side(folder, data.task, split, settings, device)
                if device.type == "cuda":
                    torch.cuda.synchronize()
                seconds[side].append(clock() - began)
        plain, ours = (
            len(chosen) / statistics.median(seconds[side][1:]) for side in (plain_loop, harness)
        )
        rows.append([data.task.title, f"{plain:.0f}", f"{ours:.0f}", f"{ours / plain:.2f}x"])

    print(f"{flags.model} on {device.type} ({platform.machine()}, {flags.threads} thread(s)), fp32")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Examples per second{' of CPU time' * flags.cpu_time}, median of {flags.repeats}\n")
    print(table(["task", "plain loop", "harness", "ratio"], rows))


if __name__ == "__main__":
    console.owns_process = True  # Tune malloc, as the command line does.
    raise SystemExit(run_command(lambda _: main(), None))
