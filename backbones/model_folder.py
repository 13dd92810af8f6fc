"""Find a model by the name that the user gives, describe it from its files, and load it.

Opening a model imports no torch, so a wrong name is reported at once.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from backbones.families import max_length
from backbones.folders import TASK_FILE, encoder_folder, has_config, read_config_values
from backbones.sentence import declared_files, embedder_files
from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.support.files import file_sha256
from data_utils.tokenizing.stock import TokenizerFiles

# Where a run, or the harness's output folder, may hold a model that is fine-tuned for a task.
TASK_MODELS = ("model/config.json", "models/*/config.json", "glue/models/*/config.json")
UNEXPORTED = {"run.json": "a run that has not finished", "checkpoint.json": "a training checkpoint"}


@dataclass(frozen=True)
class ModelFolder:
    """A model on disk, in transformers' format."""

    path: Path  # The folder that holds the config, the weights and the tokenizer.
    commit: str | None = None  # Set if the model came from the hub.

    @classmethod
    def open(
        cls,
        name: str | Path,
        cache_dir: str | None = None,
        *,
        weights: bool = True,
        for_prediction: bool = False,
    ) -> Self:
        """Return the model that a folder, a finished run or a hub name stands for.

        A run stands for its exported encoder. With `for_prediction` the model must be a task model
        or an embedder, and a run stands for the task model that it kept, if there is one. With
        `weights=False`, only the config and the tokenizer are downloaded.
        """
        root, commit = hub.fetch_model(str(name), cache_dir, weights=weights)
        folders = [root, root / "model"]
        if for_prediction and not has_config(root):
            tuned = [file.parent for pattern in TASK_MODELS for file in sorted(root.glob(pattern))]
            tuned = [folder for folder in tuned if cls(folder).auto_class]
            if len(tuned) > 1:
                choices = ", ".join(map(str, tuned))
                raise UserError(f"{name} has several models. Give one of: {choices}.")
            folders = tuned or folders
        for folder in folders:
            model = cls(encoder_folder(folder), commit)
            if has_config(model.path) and not (for_prediction and model.kind == "encoder"):
                return model
        if for_prediction:
            raise UserError(
                f"{name} holds no model that is fine-tuned for a task, and no embedder. A run "
                "keeps one for each task in --score-on, and `python -m glue_eval` does with "
                "--keep-models."
            )
        for marker, what in UNEXPORTED.items():
            if (root / marker).is_file():
                raise UserError(
                    f"{name} is {what}. Export it with `python -m pretrain export {name} --to "
                    "DIR`, then give DIR instead."
                )
        raise UserError(
            f"there is no folder with a config.json at {name}. Give a run, a transformers folder "
            "or a hub name."
        )

    @cached_property
    def config_values(self) -> dict[str, Any]:
        """The content of config.json. Unlike `read_config`, this does not import transformers."""
        return read_config_values(self.path)

    @cached_property
    def kind(self) -> Literal["encoder", "embedder", "classifier", "tagger"]:
        """What the model outputs. Regression models and cross-encoders count as classifiers."""
        architecture = "".join(self.config_values.get("architectures") or ())
        if architecture.endswith("ForTokenClassification"):
            return "tagger"
        if architecture.endswith("ForSequenceClassification") or (self.path / TASK_FILE).is_file():
            return "classifier"
        return "embedder" if embedder_files(self.path) else "encoder"

    @property
    def has_pooled_head(self) -> bool:
        """Whether it is a classifier in sentence-transformers' format, whose output is logits."""
        architecture = "".join(self.config_values.get("architectures") or ())
        is_bare = self.kind == "classifier" and not architecture.endswith("Classification")
        return is_bare and bool(embedder_files(self.path))

    @property
    def auto_class(self) -> str | None:
        """The name of the transformers class that loads its task head, if it has one."""
        unit = {"classifier": "Sequence", "tagger": "Token"}.get(self.kind)
        return unit and f"AutoModelFor{unit}Classification"

    @property
    def weight_files(self) -> list[Path]:
        """The files that transformers reads the weights from, including any index of shards."""
        formats = (sorted(self._matching(patterns)) for patterns in hub.WEIGHT_FILES)
        return next(filter(None, formats), [])

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of every byte of the config, the tokenizer, the weights and any pooling files.

        It does not depend on where the folder is, or on the model card. Runs and fine-tuning
        trials store it, so a change to the formula needs a migration.
        """
        digest = hashlib.sha256()
        for file in sorted(self._matching(hub.SMALL_FILES) + self.weight_files):
            digest.update(file.name.encode() + bytes.fromhex(file_sha256(file)))
        overrides = TokenizerFiles(self.path, str(self.path)).overrides()
        if overrides:
            digest.update(json.dumps(overrides, sort_keys=True).encode())
        for name, content in sorted(declared_files(self.path).items()):
            digest.update(name.encode() + content)
        return digest.hexdigest()

    @property
    def max_length(self) -> int:
        """The most tokens that the model's positions allow in one input."""
        return max_length(self.read_config())

    def read_config(self) -> Any:
        """Return a new transformers config, which the caller may change."""
        from backbones.configs import read_config

        return read_config(self.path)

    def load(self, head: str | None = None, config: Any = None) -> Any:
        """Return the transformers model, in fp32 and in evaluation mode.

        `head` names a transformers class, such as "AutoModelForTokenClassification", or "AutoModel"
        for the bare encoder. By default the model gets its pretraining heads.

        The folder must hold the task head's weights, unless you give a `config`, which then
        describes a head to be trained: weights that are missing or do not fit it are initialised.
        """
        import transformers

        from backbones.loading import load_model, load_weights
        from backbones.word_vectors import refuse_word_vectors

        is_finished = config is None
        config = self.read_config() if is_finished else config
        if head is None:
            return load_model(self.path, config, quiet=True)
        auto_class = getattr(transformers, head)
        model, new = load_weights(auto_class, self.path, config, other_head=not is_finished)
        if not is_finished:
            refuse_word_vectors(model.base_model, self.path)
        if new and is_finished and model.base_model is not model:
            raise UserError(
                f"{self.path} has no fine-tuned head (it lacks {new[0]}). Give a fine-tuned model, "
                "or fine-tune this one, with max_epochs above 0."
            )
        return model

    def _matching(self, patterns: list[str]) -> list[Path]:
        return [file for pattern in patterns for file in self.path.glob(pattern)]
