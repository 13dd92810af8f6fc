"""A stock transformers encoder, run on packed rows."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from backbones import apex, deberta, loading
from backbones.attention import Attention
from backbones.configs import read_config
from backbones.families import GELU, family_of
from backbones.fast import speed_up
from backbones.folders import model_folder
from backbones.freezing import freeze
from backbones.last_layer import skip_unread
from data_utils.support import hub

log = logging.getLogger("pretrain")

MOST_GRAPHS = 64


class Encoder(nn.Module):
    """`model` is the transformers model, with its MLM head.

    `width` is the size of its outputs, and `embedding_width` that of its word embeddings, which may be narrower.
    """

    def __init__(
        self,
        model: Any,
        *,
        attention: str = "auto",
        checkpoint_activations: bool = False,
        compile: bool = False,
        apex_layer_norm: bool = False,
        freeze_layers: int | None = None,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__()
        self.model, self._family = model, family_of(model.config)
        self.width: int = model.config.hidden_size
        self.embedding_width: int = model.get_input_embeddings().embedding_dim
        self._attention, self._cache_dir = Attention(model, attention), cache_dir
        self._alike = partial(
            Encoder,
            attention="dense"
            if attention == "dense"
            else "auto",  # its family may have no other path
            checkpoint_activations=checkpoint_activations,
            compile=compile,
            apex_layer_norm=apex_layer_norm,
            cache_dir=cache_dir,
        )
        self._logged: set[str] = set()
        if self._family.has_relative_positions:
            log.info(
                "Attention: dense, and without the faster parts, since %s has relative positions",
                model.config.model_type,
            )
            self._logged.add("dense")
        speed_up(model)
        if apex_layer_norm:
            apex.fuse_layer_norms(model)
        if freeze_layers is not None:
            freeze(model, freeze_layers)
        layers = model.base_model.get_submodule(self._family.layers)
        if checkpoint_activations:
            _recompute(model, layers)
        if compile:
            _compile(layers)
        self._skips = not compile and skip_unread(
            model
        )  # a compiled layer's shapes must stay fixed

    @property
    def attention(self) -> str:
        """The path of the latest forward pass: `dense` or `unpadded`."""
        return self._attention.path

    def forward(
        self,
        ids: Tensor,
        types: Tensor,
        positions: Tensor,
        owners: Tensor,
        reads: Tensor,
        shift: Tensor | None = None,
        embeddings: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """The outputs at the flat positions `reads`.

        `embeddings` stand in for those of `ids`, and `shift` is added to each. `offsets` are `example_offsets(owners)`;
        given by the host, they save a GPU a wait.
        """

        def keep(states: Tensor) -> Tensor:
            return states.flatten(0, 1).index_select(0, reads)[None]

        trunk, words = (
            self.model.base_model,
            self.model.get_input_embeddings()(ids) if embeddings is None else embeddings,
        )
        inputs = {
            "inputs_embeds": words if shift is None else words + shift,
            "position_ids": self._positions(ids, positions),
        }
        if count := self._family.token_types(self.model.config):
            inputs["token_type_ids"] = types.clamp(max=count - 1)
        if self._family.has_deberta_layers:
            return keep(deberta.run_packed(trunk, owners, inputs))[0]
        inputs |= self._attention.for_packed(owners, offsets)
        if not self._family.has_relative_positions:
            inputs["reads"] = reads
        if self.attention not in self._logged:
            log.info("Attention: %s", self.attention)
            self._logged.add(self.attention)
        outputs: Tensor = trunk(**inputs, keep=keep)[0] if self._skips else keep(trunk(**inputs)[0])
        return outputs[0]

    def mlm_transform(self, outputs: Tensor) -> Tensor:
        """The model's MLM head, short of its projection on the vocabulary."""
        self._note_use(loading.MLM_HEAD)
        for step in self._family.mlm_steps:
            outputs = F.gelu(outputs) if step == GELU else self.model.get_submodule(step)(outputs)
        return outputs

    def next_sentence_head(self) -> Callable[[Tensor], Tensor] | None:
        """The model's own, from [CLS]'s outputs to two logits, if it has one."""
        if not self._family.has_next_sentence_head:
            return None
        return lambda outputs: self.model.cls.seq_relationship(
            self.model.base_model.pooler(outputs[:, None])
        )

    def replaced_token_head(self) -> Callable[[Tensor], Tensor] | None:
        """The model's own, from a token's outputs to the logit that it was replaced, if it has one."""

        def head(outputs: Tensor) -> Tensor:
            self._note_use(loading.DISCRIMINATOR)
            return self.model.discriminator_predictions(outputs)

        return head if self._family.has_discriminator else None

    def companion(self, source: Any) -> "Encoder":
        """Another encoder, run as this one is, with its dropout: from a hub name or folder, or new from a config."""
        folder = (
            model_folder(hub.fetch(str(source), self._cache_dir))
            if isinstance(source, str | Path)
            else None
        )
        config, ours = (
            read_config(folder) if folder else type(source).from_dict(source.to_dict()),
            self._family,
        )
        family = family_of(config)
        config.update(
            dict.fromkeys(
                family.hidden_dropouts, getattr(self.model.config, ours.hidden_dropouts[0])
            )
        )
        config.update(
            {family.attention_dropout: getattr(self.model.config, ours.attention_dropout)}
        )
        other = self._alike(
            loading.load_model(folder, config) if folder else loading.new_model(config)
        )
        other._logged = self._logged
        return other

    def _positions(self, ids: Tensor, positions: Tensor) -> Tensor:
        if (padding := self._family.fixed_padding_id) is None:
            return positions + self._family.first_position(self.model.config)
        # The stock model gives no position to that id, even where the tokenizer means something else by it.
        counts = ids != padding
        before = counts.cumsum(1) - counts.long()
        starts = torch.arange(ids.shape[1], device=ids.device) - positions
        return (before - before.gather(1, starts) + 1) * counts + padding

    def _note_use(self, head: str) -> None:
        if self.training and torch.is_grad_enabled():
            loading.mark_trained(self.model, head)


def _compile(layers: Any) -> None:
    # All layers of a class share dynamo's limit of 8 graphs, past which they run uncompiled. Each
    # kind of layer needs a graph for each row length, in training and again in validation.
    dynamo = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, MOST_GRAPHS)
    for layer in layers:
        layer.compile()


def _recompute(model: Any, layers: Any) -> None:
    if not model.supports_gradient_checkpointing:
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return
    enable = getattr(
        model, "activation_checkpointing_enable", None
    )  # its name in later transformers
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    model.disable_input_require_grads()  # which would send a backward pass through frozen layers
