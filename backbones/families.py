"""What differs between the encoder families that we can train.

Packing fails silently when a family's masks or positions are wrong, so a family is supported only through an adapter
here, with a test that a packed example's outputs equal its outputs alone.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer


class Bert:
    """BERT and ERNIE."""

    auto_class = "AutoModelForPreTraining"  # which keeps the pooler and the next-sentence head
    hidden_dropouts: tuple[str, ...] = ("hidden_dropout_prob",)
    attention_dropout = "attention_probs_dropout_prob"
    has_token_types = True

    def special_ids(self, tokenizer: Tokenizer) -> dict[str, int]:
        return {"pad_token_id": tokenizer.pad_id}

    def first_position(self, config: Any) -> int:
        return 0

    def attention_mask(self, allowed: Tensor, config: Any) -> Any:
        """From (rows, 1, length, length) booleans. Always floats, since eager attention misreads booleans."""
        return torch.where(allowed, 0.0, -torch.inf)

    def layers(self, trunk: Any) -> nn.ModuleList:
        return trunk.encoder.layer

    def last_join(self, trunk: Any) -> nn.Module | None:
        """The module from which on positions no longer mix, if all of its arguments are per position."""
        return trunk.encoder.layer[-1].attention.output

    def mlm_transform(self, model: Any, outputs: Tensor) -> Tensor:
        return model.cls.predictions.transform(outputs)

    def next_sentence_head(self, model: Any) -> Callable[[Tensor], Tensor] | None:
        return lambda outputs: model.cls.seq_relationship(model.base_model.pooler(outputs[:, None]))


class Roberta(Bert):
    """RoBERTa and XLM-R."""

    auto_class = "AutoModelForMaskedLM"

    def special_ids(self, tokenizer: Tokenizer) -> dict[str, int]:
        return {"pad_token_id": tokenizer.pad_id, "bos_token_id": tokenizer.cls_id, "eos_token_id": tokenizer.sep_id}

    def first_position(self, config: Any) -> int:
        return config.pad_token_id + 1

    def mlm_transform(self, model: Any, outputs: Tensor) -> Tensor:
        return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(outputs)))

    def next_sentence_head(self, model: Any) -> None:
        return None


class ModernBert(Roberta):
    hidden_dropouts = ("embedding_dropout", "mlp_dropout")
    attention_dropout = "attention_dropout"
    has_token_types = False

    def special_ids(self, tokenizer: Tokenizer) -> dict[str, int]:
        return super().special_ids(tokenizer) | {"cls_token_id": tokenizer.cls_id, "sep_token_id": tokenizer.sep_id}

    def first_position(self, config: Any) -> int:
        return 0

    def attention_mask(self, allowed: Tensor, config: Any) -> Any:
        """Given one mask for all layers, the model would drop its sliding window."""
        places = torch.arange(allowed.shape[-1], device=allowed.device)
        near = (places[:, None] - places).abs() <= config.local_attention // 2
        mask = super().attention_mask
        return {"full_attention": mask(allowed, config), "sliding_attention": mask(allowed & near, config)}

    def layers(self, trunk: Any) -> nn.ModuleList:
        return trunk.layers

    def last_join(self, trunk: Any) -> None:
        return None

    def mlm_transform(self, model: Any, outputs: Tensor) -> Tensor:
        return model.head(outputs)


FAMILIES = {"bert": Bert(), "ernie": Bert(), "roberta": Roberta(), "xlm-roberta": Roberta(), "modernbert": ModernBert()}


def family_of(model_type: str, source: object) -> Bert:
    if model_type not in FAMILIES:
        raise UserError(
            f"{source} is a {model_type} model. The families that can be trained are {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def model_class(config: Any) -> Any:
    return getattr(transformers, FAMILIES[config.model_type].auto_class)
