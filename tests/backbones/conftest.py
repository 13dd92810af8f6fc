"""Small models of every family, and packed rows for them, with no trainer around."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM

from backbones.backbone import make_backbone
from backbones.configs import new_config
from backbones.families import FAMILIES
from backbones.loading import new_model
from data_utils.tokenizing.tokenizer import load_tokenizer


class PackedRows:
    """Rows of random tokens, from the lengths of each row's examples.

    What is left of a row is padding.
    """

    def __init__(self, rows=((150, 1, 9, 30), (200,), (3, 70)), length=200, device="cpu"):
        random = np.random.default_rng(0)
        arrays = ids, types, positions, owners = np.zeros((4, len(rows), length), np.int64)
        self.examples = []
        for row, lengths in enumerate(rows):
            for owner, (end, size) in enumerate(zip(np.cumsum(lengths), lengths, strict=True), 1):
                at = slice(end - size, end)
                ids[row, at], types[row, at] = (
                    random.integers(2, 60, size),
                    np.arange(size) > size // 2,
                )
                positions[row, at], owners[row, at] = np.arange(size), owner
                self.examples.append((row, at))
        self.ids, self.types, self.positions, self.owners = torch.from_numpy(arrays).to(device)
        self.reads = self.owners.flatten().nonzero()[:, 0]

    def logits(self, encoder, **options):
        outputs = encoder(self.ids, self.types, self.positions, self.owners, self.reads, **options)
        return encoder.model.get_output_embeddings()(encoder.mlm_transform(outputs))

    def logits_alone(self, stock):
        def alone(row, at):
            has_types = getattr(stock.config, "type_vocab_size", 0) > 1
            types = {"token_type_ids": self.types[row, at][None]} if has_types else {}
            return stock(input_ids=self.ids[row, at][None], **types).logits[0]

        return torch.cat([alone(*example) for example in self.examples])

    def kept_bytes(self, encoder):
        """What a forward pass keeps for the backward pass."""
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.untyped_storage()), id
        ):
            self.logits(encoder)
        return sum({storage.data_ptr(): storage.nbytes() for storage in kept}.values())

    def gradients(self, model, logits):
        """The loss, and each parameter's gradient."""
        model.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            logits.float(), self.ids.flatten()[self.reads].flip(0)
        )
        loss.backward()
        return {"loss": loss.detach()} | {
            name: p.grad for name, p in model.named_parameters() if p.grad is not None
        }


@pytest.fixture(scope="session")
def pack():
    return PackedRows


@pytest.fixture(scope="session")
def tokenizer(text):
    return load_tokenizer(text["tokenizer"])


@pytest.fixture(scope="session")
def small(tokenizer):
    """A function that makes a family's model, with weights so large that a wrong mask or
    position shows.
    """

    def make(name, dropout=0.0, **values):
        sizes = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 2}
        config, family = new_config(name, None, sizes | values, tokenizer, 200), FAMILIES[name]
        config.update(
            dict.fromkeys(family.hidden_dropouts, 0.0) | {family.attention_dropout: dropout}
        )
        torch.manual_seed(0)
        model = new_model(config)
        for parameter in model.parameters():
            parameter.data += 0.15 * torch.randn_like(parameter)
        return model

    return make


@pytest.fixture(scope="session")
def on_both_paths():
    return lambda model, path="unpadded": [
        make_backbone(copy.deepcopy(model), attention=each) for each in (path, "dense")
    ]


@pytest.fixture(scope="session")
def stock():
    """A function that loads a folder with stock transformers alone."""

    def load(folder, kind=AutoModelForMaskedLM):
        model, report = kind.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        return model

    return load


@pytest.fixture(autouse=True)
def attention_is_logged_again():
    """A process logs each attention path once, and every test should see its own."""
    from backbones import attention

    attention._log_once.cache_clear()
