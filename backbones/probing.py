"""Inspect a model of an unknown family by running a few forward passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backbones.pretrained import quiet_transformers
from data_utils.support.errors import UserError

TOKENS = 11
PADDING = 6


class Probe(NamedTuple):
    width: int
    output_type: type  # The class of the base model's output.
    ignores_padding: bool  # False for FNet, which has no mask, and for models with convolutions.


def probe(model: Any) -> Probe:
    """Probe a model, and raise unless it is a text encoder. The random state is unchanged."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([]), quiet_transformers():
            return _probe(model)
    except UserError:
        raise
    except Exception as error:  # A model that lacks an input may raise any type.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{_named(model)} does not run on token ids alone ({cause}). Give an encoder of text."
        ) from None
    finally:
        model.train(was_training)


def _probe(model: Any) -> Probe:
    def run(ids: Tensor) -> Any:
        mask = torch.arange(len(ids), device=model.device) < TOKENS
        return model.base_model(input_ids=ids[None], attention_mask=mask[None].long())

    # The last ids are the least likely to be special.
    ids = len(model.get_input_embeddings().weight) - 1 - torch.arange(TOKENS + PADDING)
    ids = ids.to(model.device)
    output = run(ids[:TOKENS])
    alone = output[0][0]
    if len(alone) != TOKENS:
        raise UserError(f"{_named(model)} gives no output for each token. Give an encoder of text.")
    if model.base_model is model:
        with_other_end = run(torch.cat([ids[: TOKENS - 1], ids[-1:]]))[0][0]
        if with_other_end[0].equal(alone[0]):
            raise UserError(f"{_named(model)} is a decoder: no token sees the later ones.")

    padded = run(ids)[0][0, :TOKENS]
    padded_otherwise = run(torch.cat([ids[:TOKENS], ids[:PADDING]]))[0][0, :TOKENS]
    is_near = (padded - alone).norm() <= 1e-4 * alone.norm()
    return Probe(alone.shape[1], type(output), bool(is_near) and padded.equal(padded_otherwise))


def _named(model: Any) -> str:
    return f"{model.config.name_or_path or 'the model'} ({model.config.model_type})"
