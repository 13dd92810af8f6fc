"""The encoder that pretraining tasks use: a transformers model that takes packed rows."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones import apex, deberta, layers, loading
from backbones.attention import Attention
from backbones.families import FAMILIES, GELU, family_of
from backbones.fast import speed_up
from backbones.last_layer import skip_unread
from backbones.model_folder import ModelFolder
from backbones.pretrained import quiet_transformers
from backbones.probing import probe
from backbones.sentence import SentenceConfig
from backbones.unpacking import unpack
from backbones.vocabulary_loss import vocabulary_loss
from data_utils.support.errors import UserError

log = logging.getLogger("pretrain")


@dataclass(frozen=True)
class BackboneOptions:
    """Options for running a model. Each field is the run setting of the same name."""

    attention: str = "auto"
    checkpoint_activations: bool = False
    compile: bool = False
    apex_layer_norm: bool = False
    freeze_layers: int | None = None
    cache_dir: str | None = None


class Backbone(nn.Module):
    """A transformers model with its pretraining heads, behind one interface for all families.

    `width` is the size of its outputs, and `embedding_width` that of its word embeddings, which may
    be narrower. `attention` names the attention path of the latest forward pass.
    """

    attention: str

    def __init__(self, model: Any, options: BackboneOptions, width: int) -> None:
        super().__init__()
        self.model = model
        self.options = options
        self.family = family_of(model.config)
        self.width = width
        self.embedding_width: int = model.get_input_embeddings().weight.shape[1]
        speed_up(model)
        if options.apex_layer_norm:
            apex.fuse_layer_norms(model)
        if options.freeze_layers is not None:
            layers.freeze(model, options.freeze_layers)
        if options.checkpoint_activations:
            layers.checkpoint_activations(model)
        if options.compile:
            layers.compile_each(model)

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
        """Return the outputs at the flat positions `reads`, as (reads, width).

        The first four arguments are (rows, length), as in `Rows`. `embeddings` replace the word
        embeddings of `ids`, and `shift` is added to every embedding. `offsets` are
        `example_offsets(owners)`; computing them on the host avoids waiting for a GPU.
        """
        raise NotImplementedError

    @property
    def sentence_config(self) -> SentenceConfig:
        """The pooling, prompts and other sentence-transformers settings of the exported model."""
        return SentenceConfig.from_files(self.model.side_files)

    def pool(self, outputs: Tensor, reads: Tensor, positions: Tensor, firsts: Tensor) -> Tensor:
        """Pool each example into one vector as the exported model does. Returns fp32.

        `outputs` are the outputs at the positions `reads`, which must include every token of these
        examples. `firsts` is the index in `reads` of each example's first token. The result is
        (firsts, width).
        """
        config = self.sentence_config
        outputs = outputs.float()
        if config.pooling == "cls":
            vectors = outputs.index_select(0, firsts)
        elif config.pooling == "mean":
            # Sum each example's outputs at its first position. An extra column counts the tokens.
            starts = reads - positions.flatten()[reads]
            counted = F.pad(outputs, (0, 1), value=1)
            sums = counted.new_zeros(positions.numel(), counted.shape[1]).index_add(
                0, starts, counted
            )
            own = sums.index_select(0, reads[firsts])
            vectors = own[:, :-1] / own[:, -1:]
        else:
            raise UserError(
                f"{self.model.name_or_path} pools by {config.pooling}, and only mean and cls can "
                "be trained. Give another model."
            )
        return F.normalize(vectors, dim=1) if config.normalize else vectors

    def mlm_transform(self, outputs: Tensor) -> Tensor:
        """Apply the MLM head, except for its final projection onto the vocabulary."""
        self._note_use(loading.MLM_HEAD)
        for step in self.family.mlm_steps:
            outputs = F.gelu(outputs) if step == GELU else self.model.get_submodule(step)(outputs)
        return outputs

    def mlm_logits(self, outputs: Tensor) -> Tensor:
        """Return the MLM head's logits, (outputs, vocabulary)."""
        return self.model.get_output_embeddings()(self.mlm_transform(outputs))

    def mlm_loss(self, outputs: Tensor, ids: Tensor) -> Tensor:
        """Return the summed cross-entropy of the MLM head on these outputs, against `ids`."""
        decoder = self.model.get_output_embeddings()
        return vocabulary_loss(self.mlm_transform(outputs), decoder.weight, decoder.bias, ids)

    def next_sentence_head(self) -> Callable[[Tensor], Tensor] | None:
        """Return the model's own head from [CLS]'s output to two logits, if it has one."""

        def head(outputs: Tensor) -> Tensor:
            return self.model.cls.seq_relationship(self.model.base_model.pooler(outputs[:, None]))

        return head if self.family.has_next_sentence_head else None

    def replaced_token_head(self) -> Callable[[Tensor], Tensor] | None:
        """Return ELECTRA's head, from a token's output to the logit that it was replaced."""

        def head(outputs: Tensor) -> Tensor:
            self._note_use(loading.DISCRIMINATOR)
            return self.model.discriminator_predictions(outputs)

        return head if self.family.has_discriminator else None

    def companion(self, source: Any) -> "Backbone":
        """Return a second encoder with the same options and dropout as this one.

        `source` is a hub name, a folder, or a config for a new model.
        """
        is_named = isinstance(source, str | Path)
        folder = ModelFolder.open(source, self.options.cache_dir) if is_named else None
        config = folder.read_config() if folder else copy.deepcopy(source)
        family_of(config).set_dropout(config, *self.family.dropout(self.model.config))
        model = loading.load_model(folder.path, config) if folder else loading.new_model(config)
        # Its family may have no unpadded path.
        attention = "dense" if self.options.attention == "dense" else "auto"
        options = replace(self.options, attention=attention, freeze_layers=None)
        return make_backbone(model, **vars(options))

    def _note_use(self, head: str) -> None:
        """Mark a head as trained, so that it is exported, if this is a training step."""
        if self.training and torch.is_grad_enabled():
            loading.mark_trained(self.model, head)


class Packed(Backbone):
    """Runs packed rows directly, with attention limited to each example. Needs a known family."""

    def __init__(self, model: Any, options: BackboneOptions) -> None:
        self._attention = Attention(model, options.attention)
        super().__init__(model, options, model.config.hidden_size)
        # A compiled layer's shapes must stay fixed, so it cannot skip the unread tokens.
        self._skips_unread = not options.compile and skip_unread(model)

    @property
    def attention(self) -> str:  # type: ignore[override]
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
        def keep(states: Tensor) -> Tensor:
            return states.flatten(0, 1).index_select(0, reads)[None]

        words = self.model.get_input_embeddings()(ids) if embeddings is None else embeddings
        inputs = {
            "inputs_embeds": words if shift is None else words + shift,
            "position_ids": self._positions(ids, positions),
        }
        if count := self.family.token_types(self.model.config):
            inputs["token_type_ids"] = types.clamp(max=count - 1)
        if self.family.has_deberta_layers:
            return keep(deberta.run_packed(self.model.base_model, owners, inputs))[0]
        inputs |= self._attention.for_packed(owners, offsets)
        if not self.family.has_relative_positions:
            inputs["reads"] = reads
        if self._skips_unread:
            return self.model.base_model(**inputs, keep=keep)[0][0]
        return keep(self.model.base_model(**inputs)[0])[0]

    def _positions(self, ids: Tensor, positions: Tensor) -> Tensor:
        padding = self.family.fixed_padding_id
        if padding is None:
            return positions + self.family.first_position(self.model.config)
        # The stock model skips that id when it counts positions, whichever token it stands for.
        counts = ids != padding
        before = counts.cumsum(1) - counts.long()
        starts = torch.arange(ids.shape[1], device=ids.device) - positions
        return (before - before.gather(1, starts) + 1) * counts + padding


class Stock(Backbone):
    """Runs any encoder through its standard forward pass, with one padded example per row.

    The batch shapes depend on the data, so each forward pass waits once for the device.
    """

    attention = "dense"

    def __init__(self, model: Any, options: BackboneOptions) -> None:
        if options.attention == "unpadded":
            raise UserError(
                f"attention is unpadded, but {model.config.model_type} runs with transformers' own "
                "attention, on padded rows. Leave attention out."
            )
        self._probe = probe(model)
        super().__init__(model, options, self._probe.width)
        takes_types = "token_type_ids" in inspect.signature(model.base_model.forward).parameters
        self._token_types = getattr(model.config, "type_vocab_size", 0) if takes_types else 0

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
        if shift is not None:
            words = self.model.get_input_embeddings()(ids) if embeddings is None else embeddings
            embeddings = words + shift
        batches, places = unpack(owners.cpu().numpy(), may_pad=self._probe.ignores_padding)
        outputs = []
        for batch in batches:
            sources = torch.from_numpy(batch).to(ids.device, non_blocking=True)
            with quiet_transformers():  # Some models log that they pad their input.
                states = self.model.base_model(**self._inputs(sources, ids, types, embeddings))[0]
            outputs.append(states.flatten(0, 1))
        at = torch.from_numpy(places).to(ids.device, non_blocking=True)[reads]
        return torch.cat(outputs).index_select(0, at)

    def mlm_logits(self, outputs: Tensor) -> Tensor:
        """Run the model's own forward pass, with `outputs` in place of its base model's outputs."""
        if self.model.base_model is self.model:
            raise UserError(
                f"transformers has no MLM head for {self.model.config.model_type}. Choose tasks "
                "that need none, such as those of search.yaml, and set always_mlm to false."
            )
        self._note_use(loading.MLM_HEAD)
        ids = torch.zeros(1, len(outputs), dtype=torch.long, device=outputs.device)
        given = self._probe.output_type(last_hidden_state=outputs[None])
        with _returning(self.model.base_model, given):
            return self.model(input_ids=ids).logits[0]

    def mlm_loss(self, outputs: Tensor, ids: Tensor) -> Tensor:
        return F.cross_entropy(self.mlm_logits(outputs).float(), ids, reduction="sum")

    def mlm_transform(self, outputs: Tensor) -> Tensor:
        decoder = self.model.get_output_embeddings() or nn.Identity()
        features: list[Tensor] = []
        with decoder.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)):
            self.mlm_logits(outputs)
        if not features:
            raise UserError(
                f"a task needs the input of the MLM head's last layer, and the head of "
                f"{self.model.config.model_type} has no such layer. Choose another task or style."
            )
        return features[0][0]

    def _inputs(
        self, sources: Tensor, ids: Tensor, types: Tensor, embeddings: Tensor | None
    ) -> dict[str, Tensor]:
        """Return the base model's arguments for a batch gathered from these flat positions."""
        is_real, at = sources >= 0, sources.clamp(min=0)
        inputs = {"attention_mask": is_real.long()}
        if embeddings is None:
            padding_id = getattr(self.model.config, "pad_token_id", None) or 0
            inputs["input_ids"] = ids.flatten()[at].masked_fill(~is_real, padding_id)
        else:
            words = embeddings.flatten(0, 1).index_select(0, at.flatten())
            inputs["inputs_embeds"] = words.unflatten(0, at.shape)
        if self._token_types:
            inputs["token_type_ids"] = types.flatten()[at].clamp(max=self._token_types - 1)
        return inputs


@contextmanager
def _returning(module: nn.Module, result: Any) -> Iterator[None]:
    module.forward = lambda *_, **__: result
    try:
        yield
    finally:
        del module.forward


def make_backbone(model: Any, **options: Any) -> Backbone:
    """Return the fastest backbone for a transformers model. The options are `BackboneOptions`."""
    backbone = Packed if model.config.model_type in FAMILIES else Stock
    return backbone(model, BackboneOptions(**options))
