"""What kind of model the teacher of `distil` is. It is read from the files, with no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from backbones.folders import CONFIG_FILES
from backbones.sentence import embedder_files

TASK_FILE = "task.json"
HEAD_KEYS = ("id2label", "label2id", "problem_type", "classifier_pooling")


@dataclass(frozen=True)
class Teacher:
    """A teacher, as its files describe it."""

    folder: Path
    kind: Literal["masked", "embedder", "classifier", "tagger"]
    config: dict[str, Any]
    task: dict[str, Any] | None  # The task.json of a model that the harness kept.

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        file = next(folder / name for name in CONFIG_FILES if (folder / name).is_file())
        config = json.loads(file.read_bytes())
        task_file = folder / TASK_FILE
        task = json.loads(task_file.read_bytes()) if task_file.is_file() else None
        architecture = "".join(config.get("architectures") or ())
        if architecture.endswith("ForSequenceClassification"):
            return cls(folder, "classifier", config, task)
        if architecture.endswith("ForTokenClassification"):
            return cls(folder, "tagger", config, task)
        return cls(folder, "embedder" if embedder_files(folder) else "masked", config, None)

    @property
    def auto_class(self) -> str | None:
        """transformers' class for a fine-tuned teacher, and so for its student."""
        units = {"classifier": "Sequence", "tagger": "Token"}
        return f"AutoModelFor{units[self.kind]}Classification" if self.kind in units else None

    @property
    def head(self) -> dict[str, Any]:
        """The changes to a config that give a model this teacher's outputs."""
        own = {key: self.config[key] for key in HEAD_KEYS if key in self.config}
        return {"classifier_pooling": "cls"} | own

    @property
    def pools(self) -> bool:
        """Whether it reads a text's pooled vector, and not single tokens' outputs."""
        takes_mean = self.kind == "classifier" and self.head["classifier_pooling"] == "mean"
        return takes_mean or self.kind == "embedder"
