"""`prepare` against `datasets.map` on the same text, and against itself on ten times the text.

    python benchmarks/prepare.py CORPUS [--tokenizer NAME] [--workers N] [--copies 10] [--repeats 3]

Needs the `bench` extra. Each row is measured in a fresh process, while this one samples its memory
and its folder. The cache is empty, except for the row in which a file has been added. `prepare` is
timed up to the finished split, with near copies found.

`datasets.map` is timed for the batched `map` alone, with a process per core, on paragraphs that are
already in Arrow; its disk figure includes that copy. The larger corpus is ten copies of the
smaller, so its words are soon all cached. Memory is the private memory (USS) of all processes.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low

import numpy as np
import psutil

from data_utils.building.corpus_files import CorpusFiles
from data_utils.prepare import prepare
from data_utils.readers.paths import find_files
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.store import Store
from data_utils.support.console import run_command, table
from data_utils.support.errors import UserError
from data_utils.support.pool import usable_cores
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pretrain.text.splitting import split

SAMPLE_EVERY_S = 0.25
ADDED_CHARS = 20_000


@dataclass
class Result:
    seconds: float
    cpu_s: float  # of all its processes
    main_cpu_s: float  # of the one that starts the workers: the work that more cores cannot shorten
    tokens: int
    open_s: float = 0
    memory_bytes: int = 0
    disk_bytes: int = 0  # at the peak


def clocks() -> np.ndarray:
    """The three times of a `Result`."""
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array(
        [
            time.perf_counter(),
            time.process_time() + workers.ru_utime + workers.ru_stime,
            time.process_time(),
        ]
    )


def time_prepare(text: str, tokenizer: str, cache: str, workers: int) -> list[float]:
    began = clocks()
    store, _ = prepare([text], Tokenizer(tokenizer), ReadSettings(), cache, workers)
    split(store, [98, 1, 1])
    times = clocks() - began
    return [
        *times,
        len(store.tokens),
        min(timeit.repeat(lambda: Store(store.path), number=1, repeat=20)),
    ]


def time_datasets(text: str, tokenizer: str, cache: str, workers: int) -> list[float]:
    """Only `map` is timed, and it keeps only the ids: no reading, sentences, flags or counts."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    import datasets
    import tokenizers

    datasets.disable_progress_bars()
    backend = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")

    def encode(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {
            "input_ids": [
                row.ids for row in backend.encode_batch_fast(rows["text"], add_special_tokens=False)
            ]
        }

    paragraphs = datasets.Dataset.from_text(text, cache_dir=cache)
    began = clocks()
    encoded = paragraphs.map(encode, batched=True, num_proc=workers, remove_columns="text")
    return [
        *(clocks() - began),
        sum(len(chunk.flatten()) for chunk in encoded.data["input_ids"].chunks),
    ]


def measure(job: str, text: Path, tokenizer: Tokenizer, cache: Path, workers: int) -> Result:
    cache.mkdir(exist_ok=True)
    arguments = json.dumps([job, str(text), str(tokenizer.path), str(cache), workers])
    process = subprocess.Popen(
        [sys.executable, __file__, "--job", arguments], stdout=subprocess.PIPE
    )
    memory = disk = 0
    while process.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):  # processes and files come and go
            root = psutil.Process(process.pid)
            memory = max(
                memory, sum(one.memory_full_info().uss for one in [root, *root.children(True)])
            )
            disk = max(disk, folder_bytes(cache))
        time.sleep(SAMPLE_EVERY_S)
    output = process.communicate()[0]
    if process.returncode:
        raise UserError(f"{job} failed. Is the bench extra installed?")
    return replace(
        Result(*json.loads(output)), memory_bytes=memory, disk_bytes=max(disk, folder_bytes(cache))
    )


def folder_bytes(folder: Path) -> int:
    """As `du` counts: a file with several hard links is there once."""
    stats = (Path(parent, name).stat() for parent, _, names in os.walk(folder) for name in names)
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def unpack(corpus: str, folder: Path, copies: int) -> None:
    """Decompress a corpus, so that sizes are those of the text.

    The copies differ in their first bytes, or they would be tokenised once.
    """
    folder.mkdir()
    for copy in range(copies):
        for number, path in enumerate(find_files([corpus])):
            file = InputFile(path, ReadSettings())
            with (
                file.open_bytes() as source,
                (folder / f"{copy}-{number:05}{file.suffix}").open("wb") as target,
            ):
                target.write(b"\n" * copy)
                shutil.copyfileobj(source, target)


def typical(results: list[Result]) -> Result:
    seconds = median_low(result.seconds for result in results)
    return next(result for result in results if result.seconds == seconds)


def row(name: str, text_bytes: int, result: Result) -> list[str]:
    return [
        name,
        f"{text_bytes / 1e6:.0f}",
        f"{result.tokens:,}",
        f"{result.seconds:.1f}",
        f"{result.cpu_s:.1f}",
        f"{result.main_cpu_s / result.cpu_s:.1%}",
        f"{result.memory_bytes / 1e6:.0f}",
        f"{result.disk_bytes / text_bytes:.2f}",
        f"{result.open_s * 1e3:.1f}" if result.open_s else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "corpus",
        help="a file, folder or glob of some tens of megabytes, in a format that is lines of text",
    )
    parser.add_argument("--tokenizer", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument(
        "--copies", type=int, default=10, help="how many copies of the corpus make the larger one"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="the first two rows are medians of so many, by turns"
    )
    options = parser.parse_args()

    tokenizer = load_tokenizer(options.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        small, large, lines = (
            Path(scratch) / name for name in ("small", "large", "paragraphs.txt")
        )
        unpack(options.corpus, small, 1)
        unpack(options.corpus, large, options.copies)
        with lines.open("w", encoding="utf-8") as file:
            file.writelines(
                f"{text}\n"
                for _, text in CorpusFiles([str(small)], ReadSettings()).paragraphs(
                    "Reading", sys.maxsize
                )
            )
        size = folder_bytes(small)

        def run(job: str, text: Path, cache: str) -> Result:
            return measure(job, text, tokenizer, Path(scratch, cache), options.workers)

        turns = range(options.repeats)
        pairs = [
            (run("time_datasets", lines, f"peer-{n}"), run("time_prepare", small, f"ours-{n}"))
            for n in turns
        ]
        peer, once = (typical(list(results)) for results in zip(*pairs, strict=True))
        with lines.open(encoding="utf-8") as file:
            (small / "0-00000-added.txt").write_text(file.read(ADDED_CHARS), encoding="utf-8")
        grown = run("time_prepare", small, "ours-0")
        many = run("time_prepare", large, "many")

    header = [
        "",
        "text MB",
        "tokens",
        "seconds",
        "CPU s",
        "serial",
        "peak memory MB",
        "peak disk / text",
        "open ms",
    ]
    rows = [
        row("datasets.map", size, peer),
        row("prepare", size, once),
        row("  a file added", size, grown),
    ]
    print(
        table(
            header, [*rows, row(f"prepare, {options.copies} copies", size * options.copies, many)]
        )
    )
    print(
        f"\nOn {options.workers} cores, prepare is "
        f"{peer.seconds / once.seconds:.1f}x as fast as datasets.map. "
        f"A file added takes {grown.cpu_s / once.cpu_s:.1%} of the first CPU time. "
        f"{options.copies}x the text takes {many.seconds / once.seconds:.1f}x the time "
        f"and {many.memory_bytes / once.memory_bytes:.2f}x the memory."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        name, *values = json.loads(sys.argv[2])
        print(
            json.dumps(
                {"time_prepare": time_prepare, "time_datasets": time_datasets}[name](*values)
            )
        )
    else:
        sys.exit(run_command(lambda _: main(), None))
