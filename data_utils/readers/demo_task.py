"""The demo's task: is a paragraph from Python's language reference, or from a docstring?"""

import json
import platform
import random
from pathlib import Path

from data_utils.readers.builtin import python_docs
from data_utils.support.files import build_once

TRAIN_ROWS, DEV_ROWS = 600, 200  # Of each class, where there are so many.


def write_demo_task(cache: Path) -> tuple[Path, Path]:
    """Write the task to the cache, and return its training and dev files."""
    folder = cache / "demo-task" / platform.python_version()
    build_once(folder, _write)
    return folder / "train.jsonl", folder / "dev.jsonl"


def _write(folder: Path) -> None:
    from pydoc_data.topics import topics

    reference = {
        " ".join(block.split()) for text in topics.values() for block in text.split("\n\n")
    }
    paragraphs: dict[str, list[str]] = {"reference": [], "docstring": []}
    for _, text in python_docs():
        # The reference puts code in quotation marks, which would give it away.
        paragraphs["reference" if text in reference else "docstring"].append(text.replace('"', ""))
    for texts in paragraphs.values():
        random.Random(0).shuffle(texts)
    for name, part in (("dev", slice(DEV_ROWS)), ("train", slice(DEV_ROWS, DEV_ROWS + TRAIN_ROWS))):
        rows = [
            json.dumps({"text": text, "label": label})
            for label, texts in paragraphs.items()
            for text in texts[part]
        ]
        (folder / f"{name}.jsonl").write_bytes("\n".join([*rows, ""]).encode())
