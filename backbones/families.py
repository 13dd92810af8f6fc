"""The differences between encoder families. Imports no torch.

Packing gives silently wrong results if a family's masks or positions are mishandled, so only the
families in `FAMILIES` are packed. The tests check that each gives the same outputs packed and
alone. Any other encoder runs through its standard forward pass, and is described from its config.

DeBERTa and MPNet add relative positions to their attention scores, so they keep transformers'
attention with a dense mask. Among the unpacked encoders, one whose outputs depend on padding (FNet,
ConvBERT) batches only examples of equal length. BigBird switches to full attention at its first
short example. transformers zeroes Funnel's padding embedding on loading, so its resume is not exact
to the bit.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from data_utils.support.errors import UserError

GELU = "gelu"  # A step of an MLM head that is not a module of the model.
NO_LIMIT = 2**31


@dataclass(frozen=True)
class Family:
    """The properties of an encoder architecture. The defaults are BERT's."""

    # The modules of the MLM head that precede the decoder.
    mlm_steps: tuple[str, ...] = ("cls.predictions.transform",)
    has_next_sentence_head: bool = False
    has_discriminator: bool = False  # ELECTRA's replaced-token detection head.
    has_bert_layers: bool = True  # If so, the last layer can skip the outputs that no loss reads.
    # Whether the embeddings feed a stack of like layers, with nothing before, between or after.
    has_plain_stack: bool = True
    shares_layers: bool = False  # One layer is applied at several depths.
    has_token_types: bool = True
    positions_follow_padding: bool = False  # Positions start at the padding id + 1.
    # The padding id that the model assumes, whatever its config says.
    fixed_padding_id: int | None = None
    has_relative_positions: bool = False  # Extra terms in the scores, which our attention lacks.
    has_deberta_layers: bool = False
    has_window: bool = False  # Some layers use sliding-window attention.
    # Keys of the config.
    hidden_dropouts: tuple[str, ...] = ("hidden_dropout_prob",)
    attention_dropout: str | None = "attention_probs_dropout_prob"
    control_ids: tuple[str, ...] = ("pad",)
    renamed: Mapping[str, str] = field(default_factory=dict)  # Maps BERT's keys to this family's.
    # The config of the family's base model, where it differs from transformers' defaults.
    base: Mapping[str, Any] = field(default_factory=dict)

    def key(self, berts: str) -> str:
        """Return this family's name for a key of BERT's config."""
        return self.renamed.get(berts, berts)

    def dropout(self, config: Any) -> tuple[float, float]:
        """Return the config's hidden and attention dropout."""
        hidden = getattr(config, self.hidden_dropouts[0]) if self.hidden_dropouts else 0.0
        return hidden, getattr(config, self.attention_dropout) if self.attention_dropout else 0.0

    def set_dropout(self, config: Any, hidden: float | None, attention: float | None) -> None:
        """Set the config's dropout rates. A rate of None is left unchanged."""
        rates = dict.fromkeys(self.hidden_dropouts, hidden) | {self.attention_dropout: attention}
        config.update({key: rate for key, rate in rates.items() if key and rate is not None})

    def special_ids(self, tokenizer: Any) -> dict[str, int]:
        ids = {"pad": tokenizer.pad_id, "cls": tokenizer.cls_id, "sep": tokenizer.sep_id}
        ids |= {"bos": ids["cls"], "eos": ids["sep"]}
        return {f"{role}_token_id": ids[role] for role in self.control_ids}

    def first_position(self, config: Any) -> int:
        if not self.positions_follow_padding:
            return 0
        return (self.fixed_padding_id or config.pad_token_id) + 1

    def token_types(self, config: Any) -> int:
        return config.type_vocab_size if self.has_token_types else 0


BASE_SIZE = {"hidden_size": 768, "num_hidden_layers": 12, "intermediate_size": 3072}
BERT = Family(has_next_sentence_head=True)
ROBERTA = Family(
    ("lm_head.dense", GELU, "lm_head.layer_norm"),
    positions_follow_padding=True,
    control_ids=("pad", "bos", "eos"),
)
FAMILIES = {
    "bert": BERT,
    "ernie": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "camembert": ROBERTA,
    "modernbert": Family(
        ("head",),
        has_bert_layers=False,
        has_plain_stack=False,
        has_token_types=False,
        has_window=True,
        hidden_dropouts=("embedding_dropout", "mlp_dropout"),
        attention_dropout="attention_dropout",
        control_ids=("pad", "bos", "eos", "cls", "sep"),
    ),
    "distilbert": Family(
        ("vocab_transform", "activation", "vocab_layer_norm"),
        has_bert_layers=False,
        has_token_types=False,
        hidden_dropouts=("dropout",),
        attention_dropout="attention_dropout",
        renamed={
            "hidden_size": "dim",
            "num_attention_heads": "n_heads",
            "num_hidden_layers": "n_layers",
            "intermediate_size": "hidden_dim",
        },
    ),
    "albert": Family(
        ("predictions.dense", "predictions.activation", "predictions.LayerNorm"),
        has_bert_layers=False,
        has_plain_stack=False,
        shares_layers=True,
        control_ids=("pad", "bos", "eos"),
        base=BASE_SIZE | {"embedding_size": 128},
    ),
    "electra": Family(
        ("generator_predictions",), has_discriminator=True, has_plain_stack=False, base=BASE_SIZE
    ),
    "deberta-v2": Family(  # Also v3, whose config a new model gets.
        has_bert_layers=False,
        has_plain_stack=False,
        has_relative_positions=True,
        has_deberta_layers=True,
        base=BASE_SIZE
        | {"relative_attention": True, "position_biased_input": False, "position_buckets": 256}
        | {"pos_att_type": ["p2c", "c2p"], "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    ),
    "mpnet": replace(
        ROBERTA,
        has_bert_layers=False,
        has_token_types=False,
        fixed_padding_id=1,
        has_relative_positions=True,
    ),
}

# The other types whose positions start after the padding token's id, as RoBERTa's do.
LIKE_ROBERTA = {
    "data2vec-text",
    "esm",
    "ibert",
    "layoutlmv3",
    "lilt",
    "longformer",
    "luke",
    "markuplm",
    "roberta-prelayernorm",
    "xlm-roberta-xl",
    "xmod",
}
REFUSED = {
    "perceiver": "encodes into latent vectors, and gives no output for each token",
    "reformer": "trains only on rows that are a multiple of its chunks, or of one fixed length",
}


def family_of(config: Any) -> Family:
    """Return the family of a model to be pretrained. Raises unless it is a text encoder."""
    reason = _why_refused(config)
    if reason:
        source = config.name_or_path or "the model"
        raise UserError(f"{source} ({config.model_type}) {reason}. Give an encoder of text.")
    return FAMILIES.get(config.model_type) or _described_by(config)


def max_length(config: Any) -> int:
    """Return the most tokens that a model takes, or `NO_LIMIT` if its positions set no limit."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    family = FAMILIES.get(config.model_type) or _described_by(config)
    return positions - family.first_position(config) if positions > 0 else NO_LIMIT


def _why_refused(config: Any) -> str | None:
    if config.is_encoder_decoder:
        return "is an encoder with a decoder"
    if getattr(config, "is_decoder", False) or getattr(config, "causal", False):
        return "is a decoder"
    if hasattr(config, "vision_config") or hasattr(config, "patch_size"):
        return "reads more than text"
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.model_type in FAMILIES and not is_absolute:
        return "has relative positions, which transformers no longer computes for its type"
    return REFUSED.get(config.model_type)


def _described_by(config: Any) -> Family:
    values = vars(config)
    rates = [key for key in values if "dropout" in key and type(values[key]) in (int, float)]
    rates = [key for key in rates if not key.startswith(("classifier", "summary", "pooler"))]
    of_attention = [key for key in rates if key.startswith(("attention", "attn"))]
    return Family(
        has_bert_layers=False,
        has_plain_stack=False,
        has_token_types=False,  # We would not know where to fold in a task embedding.
        positions_follow_padding=config.model_type in LIKE_ROBERTA,
        hidden_dropouts=tuple(key for key in rates if key not in of_attention),
        attention_dropout=next(iter(of_attention), None),
    )
