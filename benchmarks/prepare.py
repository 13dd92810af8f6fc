"""`prepare` against `datasets.map` on the same text, tokenizer and cores, and against itself on ten times the text.

    python benchmarks/prepare.py CORPUS [--tokenizer NAME] [--workers N] [--copies 10]

Needs the `bench` extra. Each row is measured in a fresh process with an empty cache, while this one samples its
memory and its folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from data_utils.prepare import prepare
from data_utils.readers.corpus_files import CorpusFiles
from data_utils.readers.reading import InputFile, ReadSettings, find_files
from data_utils.store import Store
from data_utils.support.console import run_command, table
from data_utils.support.errors import UserError
from data_utils.support.pool import usable_cores
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer

SAMPLE_EVERY_S = 0.25


def time_prepare(text: str, tokenizer: str, cache: str, workers: int) -> dict[str, Any]:
    began = time.perf_counter()
    store, _ = prepare([text], Tokenizer(tokenizer), ReadSettings(), cache, workers)
    seconds = time.perf_counter() - began
    open_s = min(timeit.repeat(lambda: Store(store.path), number=1, repeat=50))
    return {"seconds": seconds, "tokens": len(store.tokens), "open_s": open_s}


def time_datasets(text: str, tokenizer: str, cache: str, workers: int) -> dict[str, Any]:
    """Only `map` is timed, and it keeps only the ids: no reading, sentences, flags or counts."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    import datasets
    import tokenizers

    datasets.disable_progress_bars()
    backend = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")

    def encode(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"input_ids": [row.ids for row in backend.encode_batch_fast(rows["text"], add_special_tokens=False)]}

    paragraphs = datasets.Dataset.from_text(text, cache_dir=cache)
    began = time.perf_counter()
    encoded = paragraphs.map(encode, batched=True, num_proc=workers, remove_columns="text")
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "tokens": sum(len(chunk.flatten()) for chunk in encoded.data["input_ids"].chunks)}


def measure(job: str, text: Path, tokenizer: Tokenizer, workers: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        arguments = json.dumps([job, str(text), str(tokenizer.path), cache, workers])
        process = subprocess.Popen([sys.executable, __file__, "--job", arguments], stdout=subprocess.PIPE)
        memory = disk = 0
        while process.poll() is None:
            with suppress(psutil.Error, FileNotFoundError):  # processes and files come and go
                root = psutil.Process(process.pid)
                memory = max(memory, sum(one.memory_full_info().uss for one in [root, *root.children(True)]))
                disk = max(disk, folder_bytes(Path(cache)))
            time.sleep(SAMPLE_EVERY_S)
        output = process.communicate()[0]
        if process.returncode:
            raise UserError(f"{job} failed. Is the bench extra installed?")
        kept = folder_bytes(Path(cache))
        return {**json.loads(output), "memory": memory, "kept": kept, "disk": max(disk, kept)}


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def unpack(corpus: str, folder: Path, copies: int) -> None:
    """Decompress a corpus, so that sizes are those of the text."""
    folder.mkdir()
    for copy in range(copies):
        for number, path in enumerate(find_files(corpus)):
            file = InputFile(path, ReadSettings())
            with file.open_bytes() as source, (folder / f"{copy}-{number:05}{file.suffix}").open("wb") as target:
                shutil.copyfileobj(source, target)


def row(name: str, text_bytes: int, result: dict[str, Any]) -> list[str]:
    return [
        name,
        f"{text_bytes / 1e6:.0f}",
        f"{result['tokens']:,}",
        f"{result['seconds']:.1f}",
        f"{text_bytes / 1e6 / result['seconds']:.2f}",
        f"{result['memory'] / 1e6:.0f}",
        f"{result['kept'] / text_bytes:.2f}",
        f"{result['disk'] / text_bytes:.2f}",
        f"{result['open_s'] * 1e3:.2f}" if "open_s" in result else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="a file, folder or glob; some tens of megabytes suit")
    parser.add_argument("--tokenizer", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--copies", type=int, default=10, help="how many copies of the corpus make the larger one")
    options = parser.parse_args()

    tokenizer = load_tokenizer(options.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        small, large, lines = (Path(scratch) / name for name in ("small", "large", "paragraphs.txt"))
        unpack(options.corpus, small, 1)
        unpack(options.corpus, large, options.copies)
        with lines.open("w", encoding="utf-8") as file:
            file.writelines(f"{text}\n" for _, text in CorpusFiles([str(small)], ReadSettings()).paragraphs("Reading"))
        size = folder_bytes(small)
        peer = measure("time_datasets", lines, tokenizer, options.workers)
        once = measure("time_prepare", small, tokenizer, options.workers)
        many = measure("time_prepare", large, tokenizer, options.workers)

    header = ["", "text MB", "tokens", "seconds", "MB/s", "peak memory MB", "disk / text", "at peak", "open ms"]
    rows = [row("datasets.map", size, peer), row("prepare", size, once)]
    print(table(header, [*rows, row(f"prepare, {options.copies} copies", size * options.copies, many)]))
    print(
        f"\nOn {options.workers} cores, prepare is {peer['seconds'] / once['seconds']:.1f}x as fast as datasets.map. "
        f"{options.copies}x the text takes {many['seconds'] / once['seconds']:.1f}x the time "
        f"and {many['memory'] / once['memory']:.2f}x the memory."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        name, *values = json.loads(sys.argv[2])
        print(json.dumps({"time_prepare": time_prepare, "time_datasets": time_datasets}[name](*values)))
    else:
        sys.exit(run_command(lambda _: main(), None))
