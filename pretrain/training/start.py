"""A run's initial weights: its own checkpoint, an earlier run, a stock model, or random."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from backbones.cutting import cut_model
from backbones.families import family_of, max_length
from backbones.model_folder import ModelFolder
from backbones.sentence import as_embedder, embedder_files
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pretrain.planning.continuation import Past
from pretrain.planning.resolving import ModelSize
from pretrain.planning.settings import BY_MOVING, ModelSettings, Settings
from pretrain.planning.spec import RunSpec, StartSpec
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import fold_task_vector
from pretrain.storage.origin import content_digest, starting_model
from pretrain.tasks import MLM
from pretrain.tasks.base import Task
from pretrain.tasks.search.base import SearchTask
from pretrain.training.vocabulary import has_tokenizer, model_tokenizers, scratch_tokenizer

if TYPE_CHECKING:
    from pretrain.training.model import Model

log = logging.getLogger(__name__)

USUAL_LENGTH = 512  # The maximum input length of a new embedder, in tokens.
MOST_SPARE_ROWS = 1024  # Embedding tables are often padded to a round size.
NEED_EMBEDDINGS = ("new_words", "transfer_vocabulary", "task_embeddings")
SIZES = {  # Maps our settings to the keys of BERT's config.
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
}


@dataclass
class Start:
    folder: Path | None  # A transformers folder, or None when training from scratch.
    # The checkpoint that holds the folder. Its task heads are loaded too.
    checkpoint: Checkpoint | None
    tokenizer: Tokenizer  # The run's tokenizer.
    trained_with: Tokenizer | None = None  # The tokenizer of the initial weights, if it may differ.
    source: ModelFolder | None = None  # What `init` names in a new run, before `keep_layers`.
    resumes: bool = False  # Whether the run continues from `checkpoint`, or only starts from it.

    @classmethod
    def fetch(cls, settings: Settings, *, weights: bool = True) -> Self:
        """Return the start of a new run, and download it if needed."""
        _check_freezing(settings)
        if not settings.init:
            return cls(None, None, scratch_tokenizer(settings))
        if settings.bert_config_file:
            raise UserError(
                "bert_config_file describes a new model, but init names one that exists. "
                "Drop one of them."
            )
        if checkpoint.is_ours(Path(settings.init).expanduser()):
            earlier = checkpoint.find(settings.init)
            source = ModelFolder(earlier.encoder)
        else:
            earlier = None
            source = ModelFolder.open(settings.init, settings.cache_dir, weights=weights)
        keep_layers = settings.keep_layers if weights or earlier else None
        folder = cut_model(source.path, keep_layers, settings.cache_dir)
        return cls(folder, earlier, *model_tokenizers(settings, folder), source=source)

    @classmethod
    def resuming(cls, saved: Checkpoint, settings: Settings) -> Self:
        """Return the start of a resumed run, which needs only the checkpoint."""
        _check_freezing(settings)
        tokenizer = load_tokenizer(saved.encoder, settings.cache_dir)
        return cls(saved.encoder, saved, tokenizer, resumes=True)

    @classmethod
    def again(cls, spec: RunSpec, tokenizer: Tokenizer, cache_dir: str | None) -> Self:
        """Return the original start of an existing run that has kept its vocabulary."""
        source = starting_model(spec, cache_dir)
        earlier = spec.start.checkpoint
        return cls(source, Checkpoint(Path(earlier)) if source and earlier else None, tokenizer)

    def spec(self, settings: Settings, stored: RunSpec | None = None) -> StartSpec:
        """Return what the run records to recognise its start. `stored` is any earlier record."""
        known = stored.start.digests if stored else {}
        movable = {
            name: getattr(settings, name)
            for name, field in Settings.model_fields.items()
            if BY_MOVING in field.metadata
        }
        digests = {
            name: content_digest(Path(path), known.get(name))
            for name, path in movable.items()
            if path and Path(path).exists()
        }
        if not (self.source and self.trained_with):
            return StartSpec(digests=digests)
        has_own = has_tokenizer(self.source.path)
        return StartSpec(
            commit=self.source.commit,
            weights_digest=None if self.source.commit or self.checkpoint else self.source.digest,
            checkpoint=str(self.checkpoint.path) if self.checkpoint else None,
            new_vocabulary=has_own and self.trained_with.vocab() != self.tokenizer.vocab(),
            digests=digests,
        )

    def frozen_models(
        self, settings: Settings, past: Past | None, last_stage: str
    ) -> dict[str, Any]:
        """Return `Context.models`: the models that a task may ask for by role. None is fetched."""
        models: dict[str, Any] = {"start": self.folder, "teacher": settings.teacher}
        if past and past.checkpoint:
            spec = past.spec
            models["start"] = spec.model.init and partial(starting_model, spec, settings.cache_dir)
            for saved in checkpoint.list_valid_checkpoints(past.checkpoint.parent):
                if saved.progress.ends_stage and saved.progress.stage != last_stage:
                    models["previous"] = saved.encoder
        # A teacher from the hub that is also the starting model stays at the commit that it had.
        if past and settings.teacher == past.spec.model.init:
            models["teacher"] = past.spec.pinned_init
        return {role: model for role, model in models.items() if model}

    @property
    def is_embedder(self) -> bool:
        return bool(self.folder and embedder_files(self.folder))

    def sentence_files(self, settings: Settings) -> dict[str, bytes]:
        """Return the model's sentence-transformers files, with the run's pooling and prompts."""
        width, positions = self.size(settings)
        own = embedder_files(self.folder) if self.folder else {}
        prompts = {str(role): text for role, text in settings.prompts.items()}
        return as_embedder(own, width, min(positions, USUAL_LENGTH), settings.pooling, prompts)

    def size(self, settings: Settings) -> ModelSize:
        config = self._own_config(settings, int(settings.seq_length))
        return ModelSize(config.hidden_size, max_length(config))

    def config(self, settings: Settings) -> Any:
        """Return the model's config, checked against the stages and the tokenizer."""
        from backbones.vocabulary import check_positions

        lengths = [settings.of_stage(stage, "seq_length") for stage in settings.stages or []]
        longest = int(max(lengths, default=settings.seq_length))
        config = self._own_config(settings, longest)
        fit_config(config, settings, longest)
        if self.folder and self.trained_with:
            spare_rows = config.vocab_size - self.trained_with.size
            if not has_tokenizer(self.folder) and not 0 <= spare_rows <= MOST_SPARE_ROWS:
                raise UserError(
                    f"the tokenizer has {self.trained_with.size:,} tokens and {settings.init} has "
                    f"{config.vocab_size:,}, so they do not belong together. Set tokenizer to the "
                    "one that the model was trained with."
                )
            check_positions(config, self.trained_with, self.tokenizer)
        return config

    def _own_config(self, settings: Settings, longest: int) -> Any:
        from backbones.configs import new_config, read_config

        if self.folder:
            return read_config(self.folder)
        given = {key: getattr(settings, name) for name, key in SIZES.items()}
        sizes = {key: size for key, size in given.items() if size}
        file = Path(settings.bert_config_file) if settings.bert_config_file else None
        return new_config(settings.family or "bert", file, sizes, self.tokenizer, longest)

    def model(self, settings: Settings, tasks: Mapping[str, Task]) -> "Model":
        """Build the encoder with a head for each task."""
        import torch

        from backbones.backbone import make_backbone
        from backbones.loading import MLM_HEAD, load_model, new_model, untrained_heads
        from backbones.vocabulary import fit_vocabulary
        from pretrain.training.model import Model

        config = self.config(settings)
        torch.manual_seed(settings.seed)
        # These runs do not need the MLM head, so a missing one draws no warning.
        is_for_search = all(isinstance(task, SearchTask) for task in tasks.values())
        quiet = bool(settings.teacher or settings.labels) or is_for_search
        stock = load_model(self.folder, config, quiet=quiet) if self.folder else new_model(config)
        if self.trained_with:
            fit_vocabulary(stock, self.trained_with, self.tokenizer)
        if settings.pooling or settings.prompts:
            stock.side_files |= self.sentence_files(settings)
        encoder = make_backbone(
            stock,
            attention=settings.attention,
            checkpoint_activations=settings.checkpoint_activations,
            compile=settings.compile,
            apex_layer_norm=settings.apex_layer_norm,
            freeze_layers=settings.freeze_layers,
            cache_dir=settings.cache_dir,
        )
        model = Model(encoder, tasks, settings.task_embeddings, settings.seed)
        state = self.checkpoint.tensors(checkpoint.TASKS) if self.checkpoint else {}
        if not settings.task_embeddings:
            fold_task_vector(stock, state, None)
        new_heads = model.load_task_state(state)
        if new_heads:
            log.info("New heads: %s", ", ".join(new_heads))
        model.new_heads = {*new_heads, *([MLM] if MLM_HEAD in untrained_heads(stock) else [])}
        return model


def _check_freezing(settings: Settings) -> None:
    for name in NEED_EMBEDDINGS:
        if settings.freeze_layers is not None and getattr(settings, name):
            raise UserError(
                f"{name} needs the embeddings trained, and freeze_layers fixes them. "
                "Drop one of them."
            )


def fit_config(config: Any, settings: ModelSettings, longest: int) -> None:
    """Set the run's dropout in a model's config, and refuse settings that contradict the model."""
    family = family_of(config)
    for name, key in (SIZES | {"family": "model_type"}).items():
        asked = getattr(settings, name)
        own = getattr(config, family.key(key), None)
        if asked not in (None, own):
            raise UserError(f"{name} is {asked}, but the model has {own}. Leave {name} out.")
    family.set_dropout(config, settings.hidden_dropout, settings.attention_dropout)
    if longest > max_length(config):
        raise UserError(
            f"a stage has seq_length {longest}, but the model holds {max_length(config)} tokens. "
            "Lower that seq_length."
        )
    if settings.task_embeddings and not family.token_types(config):
        raise UserError(
            f"task_embeddings are exported in the token-type rows, which {config.model_type} lacks."
        )
