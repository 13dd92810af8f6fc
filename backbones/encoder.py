"""A stock transformers encoder, run on packed rows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from backbones import apex
from backbones.families import FAMILIES
from backbones.fast import speed_up
from pretrain.planning.settings import ModelSettings


class Encoder(nn.Module):
    """`model` is the transformers model, with its MLM head. `width` is the size of its outputs."""

    def __init__(self, model: Any, settings: ModelSettings) -> None:
        super().__init__()
        self.model, self.family = model, FAMILIES[model.config.model_type]
        self.width: int = model.config.hidden_size
        speed_up(model)
        if settings.apex_layer_norm:
            apex.fuse_layer_norms(model)
        if settings.checkpoint_activations:
            enable = getattr(model, "activation_checkpointing_enable", None)  # its name in later transformers
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        if settings.compile:
            for layer in self.family.layers(model.base_model):
                layer.compile()
        # Most outputs are read by no head, so the last layer skips them, unless its shapes must stay fixed.
        join = None if settings.compile else self.family.last_join(model.base_model)
        self._skips = join is not None
        if join:
            join.register_forward_pre_hook(lambda _, inputs: tuple(self._read(each)[None] for each in inputs))

    def forward(
        self, ids: Tensor, types: Tensor, positions: Tensor, owners: Tensor, reads: Tensor, shift: Tensor | None = None
    ) -> Tensor:
        """The outputs at the flat positions `reads`. `shift` is added to every input embedding."""
        config, self._reads = self.model.config, reads
        embeddings = self.model.get_input_embeddings()(ids)
        inputs = {
            "inputs_embeds": embeddings if shift is None else embeddings + shift,
            "position_ids": positions + self.family.first_position(config),
            "attention_mask": self.family.attention_mask(owners[:, None, :, None] == owners[:, None, None], config),
        }
        if self.family.has_token_types:
            inputs["token_type_ids"] = types.clamp(max=config.type_vocab_size - 1)
        outputs: Tensor = self.model.base_model(**inputs)[0]
        return outputs[0] if self._skips else self._read(outputs)

    def _read(self, states: Tensor) -> Tensor:
        return states.flatten(0, 1).index_select(0, self._reads)

    def mlm_transform(self, outputs: Tensor) -> Tensor:
        """The model's MLM head, short of its projection on the vocabulary."""
        return self.family.mlm_transform(self.model, outputs)

    def next_sentence_head(self) -> Callable[[Tensor], Tensor] | None:
        return self.family.next_sentence_head(self.model)
