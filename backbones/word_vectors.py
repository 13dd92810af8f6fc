"""Set an encoder's weights so that its mean output is the mean of given word vectors.

The layers become the identity, and the embeddings hold the vectors. Layer normalisation would give
every word the same norm, but a rare word must outweigh a common one. Two extra dimensions, s and
-s, therefore bring all embeddings to the same norm, and the last LayerNorm zeroes them.
"""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.loading import MLM_HEAD, mark_untrained
from data_utils.support.errors import UserError

SPARE = 2  # The extra dimensions of each embedding.
# These parameters add to a token's state: the other embeddings, and the layers' output maps.
ADDITIONS = re.compile(
    r"(position|token_type|task_type)_embeddings\.|\.(output\.dense|attn\.o|out_lin|lin2|Wo)\."
)


@torch.no_grad()
def write_word_vectors(model: Any, vectors: Tensor) -> None:
    """Store `vectors` in the embeddings. They are (vocabulary, width - SPARE), with zero mean."""
    lengths = vectors.norm(dim=1, keepdim=True)
    longest = lengths.max()
    spare = ((longest**2 - lengths**2).clamp(min=0) / 2).sqrt()
    rows = torch.cat([vectors, spare, -spare], 1) / longest
    model.get_input_embeddings().weight.copy_(rows)


@torch.no_grad()
def pass_embeddings_through(model: Any) -> None:
    """Make the encoder output the vectors given to `write_word_vectors`, or raise an error.

    This overwrites the word embeddings, because it checks the result on random ones.
    """
    encoder = model.base_model
    table = model.get_input_embeddings().weight
    for name, parameter in encoder.named_parameters():
        if ADDITIONS.search(name):
            parameter.zero_()
    norms = [module for module in encoder.modules() if isinstance(module, nn.LayerNorm)]
    for norm in norms:
        norm.reset_parameters()
    ids = torch.arange(8)[None]
    last_norm = _last_to_run(norms, encoder, ids)
    if last_norm:
        last_norm.weight[-SPARE:] = 0

    vectors = torch.randn(len(table), table.shape[1] - SPARE)
    vectors -= vectors.mean(1, keepdim=True)
    write_word_vectors(model, vectors)
    expected = F.normalize(F.pad(vectors[ids].mean(1), (0, SPARE)))
    found = F.normalize(encoder(ids)[0].mean(1))
    if found.shape != expected.shape or not torch.allclose(found, expected, atol=1e-3):
        raise UserError(
            f"words cannot write its vectors into this {model.config.model_type} model. "
            "Start from a BERT, or give --modes ict,rank."
        )
    mark_untrained(model, MLM_HEAD)


def refuse_word_vectors(model: Any, name: object) -> None:
    """Refuse to fine-tune a model that `pass_embeddings_through` has emptied."""
    additions = [weight for key, weight in model.named_parameters() if ADDITIONS.search(key)]
    if additions and not any(weight.any() for weight in additions):
        raise UserError(
            f"{name} holds only word vectors for search, and its layers are empty, so it cannot be "
            "fine-tuned. Give the model that it was made from."
        )


def _last_to_run(norms: list[nn.LayerNorm], encoder: Any, ids: Tensor) -> nn.LayerNorm | None:
    ran: list[Any] = []
    hooks = [norm.register_forward_pre_hook(lambda norm, _: ran.append(norm)) for norm in norms]
    encoder.eval()(ids)
    for hook in hooks:
        hook.remove()
    return ran[-1] if ran else None
