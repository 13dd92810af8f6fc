"""The table that `evaluate` prints: several models' MLM losses on the same held-out sets."""

from dataclasses import dataclass

from data_utils.support import markdown
from glue_eval.scoring.tables import verdict_in_words
from pretrain.planning.settings import Settings
from pretrain.reporting.measures import Measure, noise


@dataclass
class ModelLosses:
    tokenizer_key: str
    by_set: dict[str, Measure | None]  # None for a model without a trained MLM head


def notes_on(models: dict[str, ModelLosses]) -> list[str]:
    """Say which of the models cannot be compared by their losses."""
    notes = [
        f"{name} has no trained MLM head, so it has no MLM loss. "
        "Compare it by fine-tuning, with python -m glue_eval."
        for name, model in models.items()
        if not any(model.by_set.values())
    ]
    if len({model.tokenizer_key for model in models.values()}) > 1:
        notes.append(
            "These models have different tokenizers, and losses under different tokenizers cannot "
            "be compared. To compare such models, fine-tune them: "
            "python -m glue_eval --model A --baseline B."
        )
    return notes


def format_losses(models: dict[str, ModelLosses], settings: Settings) -> str:
    """Return the table. A loss is compared with the first in its column with the same tokenizer."""
    tokenizers = list(dict.fromkeys(model.tokenizer_key for model in models.values()))
    sets = list(dict.fromkeys(name for model in models.values() for name in model.by_set))
    compares = len(models) > len(tokenizers)
    header = ["model", "tokenizer"] if len(tokenizers) > 1 else ["model"]
    for name in sets:
        header += [name, "against the first"] if compares else [name]

    firsts: dict[tuple[str, str], Measure] = {}
    rows = []
    for model_name, model in models.items():
        row = [model_name]
        if len(tokenizers) > 1:
            row.append(str(tokenizers.index(model.tokenizer_key) + 1))
        for name in sets:
            loss = model.by_set.get(name)
            row.append(f"{loss.value:.3f}" if loss else "-")
            if compares:
                first = loss and firsts.setdefault((model.tokenizer_key, name), loss)
                row.append(_against(first, loss) if first and loss and first is not loss else "")
        rows.append(row)
    method = (
        f"MLM loss on {settings.eval_rows} rows of {settings.seq_length} tokens, with "
        f"{settings.mask_rate:.0%} masked ({settings.masking} masking). Lower is better"
    )
    method += "; ± is a 95% interval." if compares else "."
    notes = map(markdown.escape, [method, *notes_on(models)])
    return markdown.to_text(markdown.join(markdown.table(header, rows), *notes))


def _against(first: Measure, loss: Measure) -> str:
    gain, change = loss.gain_over(first), f"{loss.value - first.value:+.3f}"
    if gain.reason:
        return f"{change}, too little text to tell"
    return f"{change} ± {noise(gain)}, {verdict_in_words(gain)}"
