"""Small samples of labelled tasks, for the benchmarks that fine-tune many times."""

import json
import random
from pathlib import Path


def sample_task(
    folder: Path, target: Path, rows: dict[str, int], seed: int = 0, most_words: int = 10**6
) -> Path:
    """Write a copy of a task with at most so many `rows` in each role. Returns its folder."""
    target.mkdir(parents=True, exist_ok=True)
    classes = set()
    for role in ("train", "dev", "test"):
        [file] = folder.glob(f"{role}.*")
        is_conll = file.suffix != ".jsonl"
        separator = "\n\n" if is_conll else "\n"
        records = file.read_text("utf-8").strip().split(separator)
        random.Random(seed).shuffle(records)
        sample = []
        for record in records:
            fields: dict = {"label": None} if is_conll else json.loads(record)
            words = record.splitlines() if is_conll else fields["text"].split()
            if len(words) <= most_words and (role == "train" or fields["label"] in classes):
                sample.append(record)
                classes.add(fields["label"])
            if len(sample) == rows.get(role):
                break
        (target / file.name).write_text(separator.join(sample) + "\n", "utf-8")
    return target
