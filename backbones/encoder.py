"""A stock transformers encoder, run on packed rows."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from backbones import apex, attention
from backbones.families import GELU, family_of
from backbones.fast import speed_up
from backbones.last_layer import skip_unread


class Encoder(nn.Module):
    """`model` is the transformers model, with its MLM head.

    `width` is the size of its outputs, and `embedding_width` that of its word embeddings, which may be narrower.
    """

    def __init__(
        self, model: Any, *, checkpoint_activations: bool = False, compile: bool = False, apex_layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.model, self._family = model, family_of(model.config)
        self.width: int = model.config.hidden_size
        self.embedding_width: int = model.get_input_embeddings().embedding_dim
        speed_up(model)
        attention.install(model)
        if apex_layer_norm:
            apex.fuse_layer_norms(model)
        if checkpoint_activations:
            enable = getattr(model, "activation_checkpointing_enable", None)  # its name in later transformers
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        if compile:
            for layer in model.base_model.get_submodule(self._family.layers):
                layer.compile()
        self._skips = not compile and skip_unread(model)  # a compiled layer's shapes must stay fixed

    def forward(
        self,
        ids: Tensor,
        types: Tensor,
        positions: Tensor,
        owners: Tensor,
        reads: Tensor,
        shift: Tensor | None = None,
        embeddings: Tensor | None = None,
    ) -> Tensor:
        """Outputs at the flat positions `reads`. `embeddings` stand in for those of `ids`; `shift` is added to each."""

        def keep(states: Tensor) -> Tensor:
            return states.flatten(0, 1).index_select(0, reads)[None]

        config = self.model.config
        words = self.model.get_input_embeddings()(ids) if embeddings is None else embeddings
        inputs = {
            "inputs_embeds": words if shift is None else words + shift,
            "position_ids": positions + self._family.first_position(config),
            "attention_mask": attention.dense_mask(owners, config),
        }
        if count := self._family.token_types(config):
            inputs["token_type_ids"] = types.clamp(max=count - 1)
        trunk = self.model.base_model
        outputs: Tensor = trunk(**inputs, keep=keep)[0] if self._skips else keep(trunk(**inputs)[0])
        return outputs[0]

    def mlm_transform(self, outputs: Tensor) -> Tensor:
        """The model's MLM head, short of its projection on the vocabulary."""
        for step in self._family.mlm_steps:
            outputs = F.gelu(outputs) if step == GELU else self.model.get_submodule(step)(outputs)
        return outputs

    def next_sentence_head(self) -> Callable[[Tensor], Tensor] | None:
        """The model's own, from [CLS]'s outputs to two logits, if it has one."""
        if not self._family.has_next_sentence_head:
            return None
        return lambda outputs: self.model.cls.seq_relationship(self.model.base_model.pooler(outputs[:, None]))
