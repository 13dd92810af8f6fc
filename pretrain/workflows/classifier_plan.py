"""Plans one version of a classifier: its settings, its teachers and its stages.

    NAME-labels         every layer, on most of the labels, with the class names as more examples
    NAME-self-training  the top layers, on the surest pseudo-labels, with those labels replayed
    NAME-all-labels     the same, on more pseudo-labels and every label
    NAME                the same, on all the pseudo-labels

The first two hold some labels out, to score their model. With no unlabelled text, the first is
followed by NAME alone, which trains every layer on every label.
"""

import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from backbones import sentence
from backbones.families import family_of
from backbones.loading import MLM_HEAD, untrained_heads
from backbones.model_folder import ModelFolder
from data_utils.labelled.splitting import row_groups
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.planning.resolving import auto_lr
from pretrain.planning.settings import AUTO, Settings
from pretrain.storage.classifier_rows import StoredRow
from pretrain.text.documents import FRAME
from pretrain.verdict.classifier_record import ClassifierRecord, StagePlan
from pretrain.workflows.classifier_data import ClassifierTexts, lower_depth
from pretrain.workflows.classifier_inputs import MAX_CHARACTERS, as_split

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    suffix: str
    holds_out: bool  # Whether the held-out labels are kept from it.
    label_steps: int = 0  # For a stage on the labels alone.
    unlabelled_share: float = 0.0  # For a round of self-training: how much of that text it takes.


LABELS_STAGE = Stage("-labels", holds_out=True, label_steps=80)
WITHOUT_TEXT = (LABELS_STAGE, Stage("", holds_out=False, label_steps=40))
FIRST_VERSION = (
    LABELS_STAGE,
    Stage("-self-training", holds_out=True, unlabelled_share=0.7),
    Stage("-all-labels", holds_out=False, unlabelled_share=0.85),
    Stage("", holds_out=False, unlabelled_share=1.0),
)
LATER_VERSION = (
    LABELS_STAGE,
    Stage("-self-training", holds_out=True, unlabelled_share=0.7),
    Stage("", holds_out=False, unlabelled_share=1.0),
)
PASSES_PER_STEP = (0.05, 0.5)  # Keeps 80 steps between 4 and 40 passes over the labels.
# A later version's first stage is shorter if under half of the labels are new, down to this share.
MIN_LABELS_STAGE = 0.25
LABEL_REPEATS = 5  # In a round of self-training.
MIN_UNLABELLED = 50  # Fewer texts are not worth a round.
# A step takes the larger number of texts, or fewer down to the smaller if they exceed the tokens.
TEXTS_PER_STEP, STEP_TOKENS = (8, 32), 1024
TOKEN_DROPOUT = 0.15  # With MLM, the masks are the noise instead.
TOP_LR_FACTOR, MAX_TOP_LR = 6, 1e-3  # The top layers take a higher rate when they train alone.
SHORT_ROW, LONG_ROW = 128, 256
MAX_TRUNCATED = 0.05  # Rows are long if short ones would truncate more of the labelled texts.
NAMES_HANDICAP = 0.02  # The class names are dropped if they cost more accuracy than this.
TFIDF_HANDICAP = 0.03  # TF-IDF teaches too, unless it is further behind the frozen vectors.


def version_name(wanted: str | None, source: str, earlier: Collection[ClassifierRecord]) -> str:
    """Return a name whose stages are all new. By default it is that of the file `source`."""
    taken = {stage.name for version in earlier for stage in version.stages}

    def is_free(name: str) -> bool:
        return taken.isdisjoint(name + stage.suffix for stage in FIRST_VERSION)

    if wanted and not (regex.fullmatch(r"\w[\w.-]{,60}", wanted) and is_free(wanted)):
        raise UserError(
            f"the name '{wanted}' is taken, or is not a word such as february-2. "
            "Give another --name."
        )
    stem = wanted or regex.sub(r"\W+", "-", Path(source).stem)[:50].strip("-") or "labels"
    return next(filter(is_free, (f"{stem}-{n}" if n > 1 else stem for n in range(1, 10**6))))


def row_length(rows: list[StoredRow], tokenizer: Tokenizer, given: Any, longest: int) -> int:
    """Return the `seq_length` for these labelled rows, unless a number is `given`."""
    tokens = tokenizer.encode_batch([row.text[:MAX_CHARACTERS] for row in rows])
    lengths = np.array([len(ids) + FRAME for ids, _ in tokens])
    is_long = np.mean(lengths > SHORT_ROW) > MAX_TRUNCATED
    length = min(LONG_ROW if is_long else SHORT_ROW, longest) if given == AUTO else given
    if (share := np.mean(lengths > length)) > MAX_TRUNCATED:
        log.warning(f"{share:.0%} of the texts are cut to seq_length, {length} tokens")
    return length


def automatic_settings(
    texts: ClassifierTexts, start: ModelFolder, seq_length: int, ranks: int
) -> dict[str, Any]:
    """Return the values for the settings that the user left to the run."""
    is_embedder = bool(sentence.embedder_files(start.path))
    text_tokens = texts.lengths[texts.train].mean() * (1 - TOKEN_DROPOUT)
    step_tokens = np.clip(STEP_TOKENS, *(count * text_tokens for count in TEXTS_PER_STEP))
    return {
        "always_mlm": not is_embedder and MLM_HEAD not in untrained_heads(start.load()),
        "freeze_layers": 0 if is_embedder else None,
        "lr": auto_lr(start.read_config().hidden_size),
        "seq_length": seq_length,
        "batch_size": max(math.ceil(step_tokens / seq_length), ranks),
    }


def with_automatic(settings: Settings, automatic: dict[str, Any]) -> Settings:
    """Apply those values. The user's own stand, except that MLM needs a trained head."""
    return settings.replace(
        **{
            name: value
            for name, value in automatic.items()
            if getattr(settings, name) in (AUTO, None) or value is False
        }
    )


def frozen_in_self_training(start: ModelFolder, settings: Settings) -> int:
    """Return how many layers stay fixed after the first stage. With MLM, all of them train."""
    config = start.read_config()
    if settings.always_mlm or not family_of(config).has_plain_stack:
        return 0
    return lower_depth(config.num_hidden_layers)


def choose_teachers(texts: ClassifierTexts, start: Path, settings: Settings) -> dict[str, Any]:
    """Cross-validate on the starting model's vectors whether the names and TF-IDF may help."""
    known = texts.labelled(names=True, holds_out=True)
    teachers = texts.teachers(known, texts.encode(start, known))
    groups = row_groups(
        as_split([texts.rows[text] for text in texts.train], settings), settings.group_key
    )
    # One row of each group is enough, and keeps copies from being on both sides of a fold.
    rows = len(texts.names) + np.array([group[0] for group in groups])
    if len(rows) < 2:
        return {"uses_names": True, "uses_tfidf": False}
    with_names = teachers.cross_validate(teachers.frozen, rows, texts.names)
    without = teachers.cross_validate(teachers.frozen, rows, texts.names[:0])
    uses_names = with_names >= without - NAMES_HANDICAP
    tfidf = teachers.cross_validate(teachers.tfidf, rows, texts.names[: uses_names * len(known)])
    log.info(
        f"Cross-validation: frozen vectors {without:.1%}, with the class names {with_names:.1%}, "
        f"TF-IDF {tfidf:.1%}"
    )
    return {"uses_names": uses_names, "uses_tfidf": tfidf >= with_names - TFIDF_HANDICAP}


def token_dropout(settings: Settings) -> float:
    return 0.0 if settings.always_mlm else TOKEN_DROPOUT


def plan_stages(
    record: ClassifierRecord, texts: ClassifierTexts, settings: Settings, new_share: float | None
) -> list[StagePlan]:
    """Return a version's stages. `new_share` is that of new labels, or None in the first."""
    recipe = FIRST_VERSION if new_share is None else LATER_VERSION
    step_tokens = int(settings.batch_size) * int(settings.seq_length)
    # The special tokens are never deleted.
    lengths = texts.lengths - token_dropout(settings) * (texts.lengths - FRAME)
    lr = float(settings.lr)
    top_lr = max(min(TOP_LR_FACTOR * lr, MAX_TOP_LR), lr)
    stages = []
    for stage in recipe if record.unlabelled else WITHOUT_TEXT:
        labelled = texts.labelled(names=record.uses_names, holds_out=stage.holds_out)
        one_pass, unlabelled = lengths[labelled].sum(), lengths[texts.unlabelled].sum()
        tokens = LABEL_REPEATS * one_pass + stage.unlabelled_share * unlabelled
        if stage.label_steps:
            least, most = (passes * one_pass for passes in PASSES_PER_STEP)
            tokens = stage.label_steps * min(max(step_tokens, least), most)
        if stage is LABELS_STAGE and new_share is not None:
            tokens *= np.clip(2 * new_share, MIN_LABELS_STAGE, 1)
        trains_top = record.frozen_layers and not stage.label_steps
        plan = StagePlan(
            name=record.name + stage.suffix,
            tokens=math.ceil(tokens / step_tokens) * step_tokens,
            lr=top_lr if trains_top else lr,
            holds_out=stage.holds_out,
            unlabelled_share=stage.unlabelled_share,
        )
        stages.append(plan)
    return stages
