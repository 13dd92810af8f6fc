"""Labelling a file: `predict`, in torch and in ONNX with int8, beside transformers' `pipeline`.

    python benchmarks/predict.py [MODEL FILE] [--int8 EXPORT] [--repeats 3]
    python benchmarks/predict.py --memory

MODEL is a kept classifier, and FILE has JSON Lines with `text` and a label. Each side loads the
model, reads the file and writes its answers. They take turns, and medians are compared. Without a
model, it makes up rows and a model of MiniLM's size, and needs no network. On a GPU both sides run
in its half precision.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import pretrain
from backbones.device import DTYPES, choose_device, choose_precision, device_name
from data_utils.support import console
from data_utils.support.console import table
from pretrain.serving.runtime import has_onnx

DEVICE = choose_device("auto", 0)
IS_GPU = DEVICE.type == "cuda"
BATCH_SIZES = (64, 256) if IS_GPU else (8, 32)
WORDS = [f"w{number}" for number in range(30_000)]

Side = Callable[[Path, Path], object]  # It is given the file to read, and the one to write.


def read_rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def pipeline(
    model: Path, file: Path, to: Path, *, size: int, sort: bool = False, attention: str = "sdpa"
) -> None:
    classify = transformers.pipeline(
        "text-classification",
        str(model),
        device=DEVICE,
        dtype=DTYPES[choose_precision("auto", DEVICE)],
        model_kwargs={"attn_implementation": attention},
    )
    rows = read_rows(file)
    ordered = sorted(rows, key=lambda row: len(row["text"])) if sort else rows
    answers = classify([row["text"] for row in ordered], batch_size=size, truncation=True)
    for row, answer in zip(ordered, answers, strict=True):
        row |= {"prediction": answer["label"], "confidence": answer["score"]}
    to.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def sides(model: Path, int8: Path | None) -> dict[str, Side]:
    small, large = BATCH_SIZES
    stock = partial(pipeline, model)
    found: dict[str, Side] = {
        f"pipeline, batches of {size}": partial(stock, size=size) for size in (large, small)
    }
    if IS_GPU and transformers.utils.is_flash_attn_2_available():
        found["pipeline, flash-attn"] = partial(stock, size=large, attention="flash_attention_2")
    found["the first, on rows sorted by length"] = partial(stock, size=large, sort=True)
    found["predict"] = partial(pretrain.predict, model)
    if int8:
        found["predict, ONNX in int8"] = partial(pretrain.predict, int8)
    return found


def race(
    contenders: dict[str, Side], file: Path, label_key: str, repeats: int, scratch: Path
) -> str:
    rows = read_rows(file)
    warm_up = scratch / "warm-up.jsonl"
    warm_up.write_text("".join(json.dumps(row) + "\n" for row in rows[:16]), encoding="utf-8")
    outputs = {name: scratch / f"{number}.jsonl" for number, name in enumerate(contenders)}
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for source in [warm_up, *[file] * repeats]:
        for name, side in contenders.items():
            began = time.perf_counter()
            side(source, outputs[name])
            speeds[name].append(len(rows) / (time.perf_counter() - began))

    medians = {name: statistics.median(found[1:]) for name, found in speeds.items()}
    answers = {name: [row["prediction"] for row in read_rows(to)] for name, to in outputs.items()}
    first, second, *_ = contenders
    lines = []
    for name, speed in medians.items():
        right = np.mean(np.equal(answers[name], [str(row[label_key]) for row in rows]))
        same = np.mean(np.equal(answers[name], answers[first]))
        ratios = [f"{speed / medians[peer]:.2f}x" for peer in (first, second)]
        lines.append([name, f"{speed:,.0f}", *ratios, f"{right:.2%}", f"{same:.2%}"])
    header = ["side", "rows/s", "over the first", "over the second", "accuracy", "as the first"]
    return table(header, lines)


def make_up_model(folder: Path, layers: int, width: int) -> Path:
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(vocab)})
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    sizes |= {"vocab_size": len(vocab), "num_attention_heads": max(width // 32, 1)}
    config = transformers.BertConfig(num_labels=77, **sizes)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


def make_up_rows(file: Path, count: int) -> Path:
    """Their lengths are spread as those of support tickets are."""
    rng = random.Random(0)
    with file.open("w", encoding="utf-8") as stream:
        for _ in range(count):
            text = " ".join(rng.choices(WORDS, k=math.ceil(rng.lognormvariate(2.4, 0.5))))
            print(json.dumps({"text": text, "label": "LABEL_0"}), file=stream)
    return file


def memory(scratch: Path) -> str:
    """The command's peak memory. The model is tiny, so that it hides no growth."""
    model = make_up_model(scratch / "model", layers=1, width=8)
    lines = []
    for count in (100_000, 1_000_000):
        file = make_up_rows(scratch / "rows.jsonl", count)
        words = ["-m", "pretrain", "predict", model, file, "--to", scratch / "labelled.csv"]
        child = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit("predict failed")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        lines.append([f"{count:,}", f"{peak_bytes / 1e6:,.0f}"])
    return table(["rows", "peak MB"], lines, left=0)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--int8", type=Path, help="the model's export, if it has been made")
    parser.add_argument("--label-key", default="label")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="peak memory, for two sizes of file")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.memory:
        print(memory(scratch))
        return

    model = options.model or make_up_model(scratch / "model", layers=6, width=384)
    file = options.file or make_up_rows(scratch / "rows.jsonl", 50_000 if IS_GPU else 2_000)
    int8 = options.int8
    if not int8 and not IS_GPU and has_onnx():
        int8 = pretrain.export(model, scratch / "int8", format="onnx", int8=True)
    print(
        f"{device_name(DEVICE)}, {torch.get_num_threads()} thread(s); "
        f"{choose_precision('auto', DEVICE)}; torch {torch.__version__}; "
        f"transformers {transformers.__version__}; median of {options.repeats}"
    )
    print(race(sides(model, int8), file, options.label_key, options.repeats, scratch))


if __name__ == "__main__":
    console.owns_process = True  # Tune malloc, as the command line does.
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
