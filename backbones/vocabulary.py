"""Move a model to another vocabulary, as in Fast Vocabulary Transfer (Gee et al., 2022).

A token that is in both vocabularies keeps its embedding. Any other token starts from the mean
embedding of its pieces in the old vocabulary.

A token that the old pieces cannot encode gets random values with the old rows' mean and spread. In
a transfer, a new token's output bias is lowered by 1 for each piece beyond the first; otherwise
thousands of new tokens would each be as likely as their pieces. Special tokens are matched by role,
and a model that counts positions from the padding token's id must keep that id.
"""

import logging
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backbones.families import FAMILIES, family_of
from backbones.pretrained import quiet_transformers
from data_utils.support.errors import UserError
from data_utils.tokenizing.pieces import old_pieces
from data_utils.tokenizing.tokenizer import Tokenizer

log = logging.getLogger("pretrain")


def fit_vocabulary(model: Any, old: Tokenizer, new: Tokenizer) -> None:
    """Convert a model's embeddings and decoder from `old` to `new`, deterministically."""
    rows = len(model.get_input_embeddings().weight)
    if new.size <= rows and old.vocab() == new.vocab():
        return
    _check_movable(model, rows)
    pieces = old_pieces(old, new, rows)
    extends = old.vocab().items() <= new.vocab().items()
    if extends:
        # Keep the spare rows of a table that is padded to a round size.
        pieces += [[id_] for id_ in range(new.size, rows)]
    else:
        _renumber_controls(model.config, old, new)
    kept = sum(len(ids) == 1 for ids in pieces[: new.size])
    unknown = pieces.count([])
    log.info(
        "Embeddings: %d tokens keep a row, %d start from the mean of their old pieces, "
        "and %d have none and are new",
        kept,
        new.size - kept - unknown,
        unknown,
    )

    tables = [_moved(table.detach(), pieces) for table in _tables(model)]
    embeddings = model.get_input_embeddings()
    if embeddings.padding_idx is not None:
        embeddings.padding_idx = model.config.pad_token_id
    with quiet_transformers(), torch.random.fork_rng([]):
        model.resize_token_embeddings(len(pieces), mean_resizing=False)
    for table, values in zip(_tables(model), tables, strict=True):
        table.data.copy_(values)
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if not extends and bias is not None:
        # A new token is rarer than its pieces. Lower its bias, or it would crowd out the kept
        # tokens.
        bias.data -= torch.tensor([max(len(ids) - 1, 0) for ids in pieces])


def check_positions(config: Any, old: Tokenizer, new: Tokenizer) -> None:
    if new.pad_id != old.pad_id and family_of(config).first_position(config):
        raise UserError(
            f"{config.model_type} counts positions from its padding token's id, {old.pad_id}, and "
            f"the new tokenizer's is {new.pad_id}. Leave tokenizer out, and one that fits is "
            "trained on the corpus."
        )


def _check_movable(model: Any, rows: int) -> None:
    """Refuse a model with further per-token tensors, which would keep the old tokens' rows."""
    if model.config.model_type in FAMILIES:
        return
    known = set(_tables(model))
    tensors = model.state_dict(keep_vars=True)
    others = [
        name for name, tensor in tensors.items() if rows in tensor.shape and tensor not in known
    ]
    if others:
        raise UserError(
            f"the vocabulary of {model.config.model_type} cannot be changed, since {others[0]} "
            "depends on it too. Keep the model's own tokenizer."
        )


def _renumber_controls(config: Any, old: Tokenizer, new: Tokenizer) -> None:
    moved = {old.role_id(role): new.role_id(role) for role in old.roles.keys() & new.roles.keys()}
    config.update(
        {key: moved.get(id_) for key, id_ in config.to_dict().items() if key.endswith("_token_id")}
    )
    config.update(family_of(config).special_ids(new))


def _tables(model: Any) -> list[Tensor]:
    output = model.get_output_embeddings()
    tables = [
        model.get_input_embeddings().weight,
        *([output.weight, output.bias] if output else []),
    ]
    return [table for table in tables if table is not None]


def _moved(table: Tensor, pieces: list[list[int]]) -> Tensor:
    """Return a table with a row for each list of pieces, which is the mean of their rows."""
    matrix = table.view(len(table), -1)
    starts = torch.tensor([0, *accumulate(map(len, pieces[:-1]))])
    moved = F.embedding_bag(
        torch.tensor([id_ for ids in pieces for id_ in ids]), matrix, starts, mode="mean"
    )
    # Tokens that the old vocabulary cannot spell get random rows with the old rows' statistics.
    unknown = torch.tensor([not ids for ids in pieces])
    noise = torch.randn(
        int(unknown.sum()), matrix.shape[1], generator=torch.Generator().manual_seed(0)
    )
    moved[unknown] = matrix.mean(0) + matrix.std(0) * noise
    return moved.view(len(pieces), *table.shape[1:])
