"""Where a run's weights come from: a checkpoint to resume, an earlier run, a transformers model, or nothing."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backbones.families import family_of
from backbones.folders import has_config, model_folder
from data_utils.support import hub
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pretrain.planning.plan import Plan
from pretrain.planning.settings import ModelSettings, Settings
from pretrain.storage import checkpoint
from pretrain.storage.checkpoint import Checkpoint
from pretrain.training.vocabulary import has_tokenizer, model_tokenizers, scratch_tokenizer

if TYPE_CHECKING:
    from pretrain.training.model import Model

log = logging.getLogger(__name__)

MOST_SPARE_ROWS = 1024  # embedding tables are often padded to a round size
NEED_EMBEDDINGS = ("new_words", "transfer_vocabulary", "task_embeddings")
SIZES = {  # from settings to the keys of BERT's config
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
}


@dataclass
class Origin:
    folder: Path | None  # a transformers folder
    checkpoint: Checkpoint | None
    tokenizer: Tokenizer
    trained_with: Tokenizer | None = (
        None  # the tokenizer of the weights in `folder`, where the run's may be another
    )

    @classmethod
    def find(
        cls,
        settings: Settings,
        plan: Plan,
        resumed: Checkpoint | None = None,
        *,
        weights: bool = True,
    ) -> "Origin":
        """Downloads what is missing. A resume needs nothing from where the run first began."""
        for name in NEED_EMBEDDINGS if settings.freeze_layers is not None else ():
            if getattr(settings, name):
                raise UserError(
                    f"{name} needs the embeddings trained, and freeze_layers fixes them. Drop one of them."
                )
        if resumed:
            folder = resumed.path / checkpoint.ENCODER
            return cls(folder, resumed, load_tokenizer(folder, settings.cache_dir))
        if not settings.init:
            return cls(None, None, scratch_tokenizer(settings, plan))
        if settings.bert_config_file:
            raise UserError(
                "bert_config_file describes a new model, but init names one that exists. Drop one of them."
            )
        earlier = (
            checkpoint.find(settings.init) if checkpoint.is_ours(Path(settings.init)) else None
        )
        folder = (
            earlier.path / checkpoint.ENCODER
            if earlier
            else model_folder(hub.fetch(settings.init, settings.cache_dir, weights=weights))
        )
        if not has_config(folder):
            raise UserError(
                f"init is {settings.init}, which holds no config.json. Give a model, a run or a checkpoint."
            )
        return cls(folder, earlier, *model_tokenizers(settings, plan, folder))

    def config(self, settings: Settings, plan: Plan) -> Any:
        """The model's config, checked against the plan and the tokenizer."""
        from backbones.configs import new_config, read_config
        from backbones.vocabulary import check_positions

        longest = max(stage.style.seq_length for stage in plan.stages)
        if self.folder:
            config = read_config(self.folder)
        else:
            sizes = {
                key: getattr(settings, name)
                for name, key in SIZES.items()
                if getattr(settings, name)
            }
            file = Path(settings.bert_config_file) if settings.bert_config_file else None
            config = new_config(settings.family or "bert", file, sizes, self.tokenizer, longest)
        fit_config(config, settings, longest)
        if self.folder and self.trained_with:
            size = self.trained_with.size
            if (
                not has_tokenizer(self.folder)
                and not 0 <= config.vocab_size - size <= MOST_SPARE_ROWS
            ):
                raise UserError(
                    f"the tokenizer has {size:,} tokens and {settings.init} has {config.vocab_size:,}, so they do not "
                    "belong together. Set tokenizer to the one that the model was trained with."
                )
            check_positions(config, self.trained_with, self.tokenizer)
        return config

    def model(self, settings: Settings, plan: Plan) -> "Model":
        import torch
        from safetensors.torch import load_file

        from backbones.encoder import Encoder
        from backbones.loading import load_model, new_model
        from backbones.vocabulary import fit_vocabulary
        from pretrain.storage.exporting import fold_task_vector
        from pretrain.training.model import Model

        config = self.config(settings, plan)
        torch.manual_seed(settings.seed)
        stock = load_model(self.folder, config) if self.folder else new_model(config)
        if self.trained_with:
            fit_vocabulary(stock, self.trained_with, self.tokenizer)
        encoder = Encoder(
            stock,
            attention=settings.attention,
            checkpoint_activations=settings.checkpoint_activations,
            compile=settings.compile,
            apex_layer_norm=settings.apex_layer_norm,
            freeze_layers=settings.freeze_layers,
            cache_dir=settings.cache_dir,
        )
        model = Model(encoder, plan.tasks, settings.task_embeddings, settings.seed)
        state = load_file(self.checkpoint.path / checkpoint.TASKS) if self.checkpoint else {}
        if not settings.task_embeddings:
            fold_task_vector(stock, state, None)
        if new := model.load_task_state(state):
            log.info("New heads: %s", ", ".join(new))
        return model


def fit_config(config: Any, settings: ModelSettings, longest: int) -> None:
    """Set the run's dropout in a model's config, and refuse what the run asks and the model is not."""
    family = family_of(config)
    for name, key in (SIZES | {"family": "model_type"}).items():
        own = getattr(config, family.key(key))
        if getattr(settings, name) not in (None, own):
            raise UserError(
                f"{name} is {getattr(settings, name)}, but the model has {own}. Leave {name} out."
            )
    if settings.hidden_dropout is not None:
        config.update(dict.fromkeys(family.hidden_dropouts, settings.hidden_dropout))
    if settings.attention_dropout is not None:
        config.update({family.attention_dropout: settings.attention_dropout})
    if longest > (limit := config.max_position_embeddings - family.first_position(config)):
        raise UserError(
            f"a stage has seq_length {longest}, but the model holds {limit} tokens. Lower that seq_length."
        )
    if settings.task_embeddings and not family.token_types(config):
        raise UserError(
            f"task_embeddings are exported in the token-type rows, which {config.model_type} lacks."
        )
