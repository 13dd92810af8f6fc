"""The model under test: finding it, loading it with a task's head, and telling what a trained head's outputs mean."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from backbones import attention
from backbones.configs import read_config
from backbones.fast import speed_up
from backbones.folders import has_config, model_folder
from backbones.last_layer import first_token, skip_unread
from backbones.loading import load_weights, quiet_transformers
from data_utils.readers import tagged
from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import TokenizerFiles, stock_tokenizer
from glue_eval.finetuning.batches import Encoded, encode_texts
from glue_eval.finetuning.words import EncodedWords
from glue_eval.tasks import TASKS, ScoredTask

STOCK_ROW = (
    512  # tokens that a finished tagger reads at once, if it can, whatever max_seq_length is
)


def find_model(name: str, cache_dir: str | None) -> Path:
    """The transformers folder behind a pretraining run, a folder or a hub name."""
    folder = model_folder(hub.fetch(name, cache_dir))
    if has_config(folder):
        return folder
    if has_config(folder / "model"):
        return folder / "model"
    for marker, what in (
        ("run.json", "a run that has not finished"),
        ("checkpoint.json", "a training checkpoint"),
    ):
        if (folder / marker).is_file():
            raise UserError(
                f"{name} is {what}. Export it with `python -m pretrain export {name} --to DIR`, then give DIR instead."
            )
    raise UserError(
        f"{name} is no folder with a config.json. Give a run, a transformers folder or a hub name."
    )


def fingerprint(folder: Path) -> str:
    """A hash of a model's config, tokenizer and weights, wherever they lie."""
    patterns = hub.SMALL_FILES + next(
        (p for p in hub.WEIGHT_FILES if any(any(folder.glob(one)) for one in p)), []
    )
    digest = hashlib.sha256()
    for file in sorted(file for pattern in patterns for file in folder.glob(pattern)):
        with file.open("rb") as stream:
            digest.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    if overrides := TokenizerFiles(
        folder, str(folder)
    ).overrides():  # trials that lacked them had other tokens
        digest.update(json.dumps(overrides, sort_keys=True).encode())
    return digest.hexdigest()


class Candidate:
    """A model folder that is known to load, with its tokenizer."""

    def __init__(self, folder: Path, max_seq_length: int, *, tags: bool = False) -> None:
        """`tags` says whether the head that it came with, if any, is to be a tagger's."""
        self.folder, self.config = folder, read_config(folder)
        self.tokenizer = stock_tokenizer(folder, split_special_tokens=True)
        with torch.random.fork_rng([]):
            model, self.untrained = _load(folder, self.config, tags)
        if self.tokenizer.pad_token_id is None:
            raise UserError(
                f"{folder} holds no tokenizer with a padding token. Save the model's tokenizer there."
            )
        if len(self.tokenizer) > (rows := model.get_input_embeddings().num_embeddings):
            raise UserError(
                f"the tokenizer in {folder} has {len(self.tokenizer):,} tokens, but the model only {rows:,}. "
                "Save the model's own tokenizer there."
            )
        self.longest = _longest_input(model)
        self.max_length = min(max_seq_length, self.longest)

    def encode(self, texts: Sequence[tuple[str, ...]]) -> Encoded:
        has_segments = getattr(self.config, "type_vocab_size", 0) > 1
        segments = has_segments and "token_type_ids" in self.tokenizer.model_input_names
        return encode_texts(texts, self.tokenizer, self.max_length, segments)

    def encode_words(
        self, sentences: Sequence[tuple[str, ...]], *, as_trained: bool = False
    ) -> EncodedWords:
        stock = min(STOCK_ROW, self.longest) if as_trained else 0
        return EncodedWords(sentences, self.tokenizer, max(self.max_length, stock))

    def as_trained(self, task: ScoredTask) -> Any:
        """The model with the head that it came with."""
        return _faster(_load(self.folder, self.config, task.is_tagging)[0], task)

    def for_task(self, task: ScoredTask, dropout: float | None, weights: Path | None = None) -> Any:
        """The model, or the later `weights` of it, with a new output layer drawn from torch's generator."""
        config = type(self.config).from_dict(self.config.to_dict())
        config.id2label = dict(enumerate(task.classes or ["score"]))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = "single_label_classification" if task.classes else "regression"
        if task.is_tagging:
            config.problem_type = None
        if dropout is not None:
            config.update(
                {key: dropout for key, rate in config.to_dict().items() if _is_dropout(key, rate)}
            )
        model, _ = _load(weights or self.folder, config, task.is_tagging)
        # A loaded output layer of the right size may still number its classes for another task.
        body = set(model.base_model.modules())
        output = [
            layer
            for layer in model.modules()
            if isinstance(layer, torch.nn.Linear) and layer not in body
        ][-1]
        torch.nn.init.normal_(output.weight, std=getattr(config, "initializer_range", 0.02))
        if output.bias is not None:
            torch.nn.init.zeros_(output.bias)
        return _faster(model, task)

    def save(self, model: Any, folder: Path) -> None:
        if self.longest < 2**31:  # so that a pipeline knows where to cut a long text
            self.tokenizer.model_max_length = min(self.tokenizer.model_max_length, self.longest)
        with quiet_transformers():
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def output_classes(self, task: ScoredTask, given: Sequence[str] | None) -> list[str] | None:
        """The class that each output of the model's own head stands for; None for regression."""
        if self.untrained:
            raise UserError(
                f"max_epochs is 0, but {self.folder} has no fine-tuned head (it lacks {self.untrained[0]}). "
                "Give a fine-tuned model, or let it train."
            )
        count = self.config.num_labels
        if (count == 1) != (task.classes is None):
            needs = (
                f"one for each of its {len(task.classes)} classes"
                if task.classes
                else "a single score"
            )
            raise UserError(
                f"the model has {count} output(s), but {task.title} needs {needs}. Check --tasks."
            )
        if task.classes is None:
            return None
        if given and len(given) != count:
            raise UserError(
                f"model_labels lists {len(given)} classes, but the model has {count} outputs."
            )

        names = list(
            given or (re.sub("^LABEL_", "", str(self.config.id2label[n])) for n in range(count))
        )
        if task.is_tagging:
            return _as_tags(names, task)
        if task.numbered and sorted(names) == ["0", "1"]:
            names = [task.classes[int(name)] for name in names]
        matches = [task.class_of(name) for name in names]
        # A dev file of the user's may lack some of the model's classes, but a GLUE task's are all known.
        if not set(matches) >= set(range(len(task.classes))) or (
            None in matches and task.name in TASKS
        ):
            raise UserError(
                f"the model calls its outputs {', '.join(given or map(str, self.config.id2label.values()))}, but "
                f"{task.title}'s classes are {', '.join(task.classes)}. Check --tasks, or give --model-labels with "
                "the class of each output, in order."
            )
        return [
            name if match is None else task.classes[match]
            for name, match in zip(names, matches, strict=True)
        ]


def _as_tags(names: Sequence[str], task: ScoredTask) -> list[str]:
    """A tagger's own tags, with their types spelt as in the task's files."""
    types: dict[str, str] = {}
    tags = [tagged.spell(name, types) for name in [*(task.classes or []), *names]][-len(names) :]
    if None in tags:
        raise UserError(
            f"the model calls its outputs {', '.join(names):.200}, but {task.title} needs tags such as O and B-PER. "
            "Give a tagging model, or --model-labels with the tag of each output, in order."
        )
    return list(map(str, tags))


def _load(folder: Path, config: Any, tags: bool) -> tuple[Any, list[str]]:
    """A classifier of tokens or of sequences, and the names of the weights in its head that the folder lacks."""
    auto_class = AutoModelForTokenClassification if tags else AutoModelForSequenceClassification
    return load_weights(auto_class, folder, config, other_head=True)


def _faster(model: Any, task: ScoredTask) -> Any:
    speed_up(model)
    attention.install(model)
    if not task.is_tagging:
        skip_unread(model, first_token)
    return model


def _longest_input(model: Any) -> int:
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)  # RoBERTa's positions start after it
    rows = getattr(model.config, "max_position_embeddings", 0)
    return rows - (0 if padding is None else padding + 1) if rows > 0 else 2**31


def _is_dropout(key: str, rate: object) -> bool:
    return "dropout" in key and type(rate) in (int, float)
