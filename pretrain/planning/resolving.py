"""Resolves settings against a model and its corpora: `auto` becomes numbers, budgets steps."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from pretrain.planning.loading import make_tasks
from pretrain.planning.schedule import (
    TASK_STAGE,
    PassTokens,
    default_budget,
    expand_schedule,
    main_stages,
)
from pretrain.planning.settings import (
    AUTO,
    ModelSettings,
    OptimiserSettings,
    Settings,
    StageSettings,
    VocabularySettings,
)
from pretrain.planning.sources import Corpora, corpus_names, corpus_weights
from pretrain.planning.spec import DataSpec, RunSpec, StartSpec
from pretrain.planning.stages import StageCompiler

AUTO_SETTINGS = ("lr", "batch_size", "seq_length", "train_tokens", "blend_cost")
# The learning rate falls as a power of the width, through the usual rates of BERT-Tiny and -base.
TINY_WIDTH, TINY_LR = 128, 1e-3
LR_EXPONENT = 1.67
SMALL_WIDTH = 384  # Models up to this width get short rows and small batches.
SMALL_SHAPE, LARGE_SHAPE = (32, 128), (64, 256)  # (batch_size, seq_length)
MIN_BATCH_SIZE, MIN_STEPS = 8, 200  # The batch is halved until the run has enough steps.
BLEND_COST = 0.1


class ModelSize(NamedTuple):
    width: int
    positions: int  # The longest input, in tokens.


BERT_BASE = ModelSize(768, 512)


def auto_lr(width: int) -> float:
    """Return the peak learning rate for training all layers of a model this wide."""
    return float(f"{TINY_LR * min(TINY_WIDTH / width, 1) ** LR_EXPONENT:.1e}")


def resolve(
    settings: Settings,
    model_size: Callable[[Settings], ModelSize] = lambda _: BERT_BASE,
    corpora: Corpora | None = None,
    stored: RunSpec | None = None,
    ranks: int = 1,
) -> tuple[Settings, RunSpec]:
    """Return the settings with numbers in place of `auto`, and the spec that they compile to.

    Args:
        model_size: Reads the size of the model. It is called only if a setting needs it.
        corpora: The run's text. Without it, budgets assume a corpus of 10M tokens.
        stored: The spec of the run being resumed, whose values for `auto` are kept.

    The spec's `start` and `tasks` are left empty, since they need the weights and the tasks' data.
    """
    tasks = make_tasks(settings)
    earlier = stored.automatic if stored else {}
    automatic = [name for name in AUTO_SETTINGS if getattr(settings, name) == AUTO]
    chosen: dict[str, int | float] = {}

    def choose(name: str, value: int | float) -> Settings:
        if name in automatic:
            chosen[name] = earlier.get(name, value)
        return settings.replace(**chosen)

    needs_size = any(name not in earlier for name in automatic)
    size = model_size(choose("seq_length", LARGE_SHAPE[1])) if needs_size else BERT_BASE
    batch_size, seq_length = SMALL_SHAPE if size.width <= SMALL_WIDTH else LARGE_SHAPE
    choose("lr", auto_lr(size.width))
    choose("blend_cost", BLEND_COST)
    settings = choose("seq_length", min(seq_length, size.positions))

    one_pass = PassTokens()
    if corpora and settings.budget_depends_on_corpus:
        task_text = [stage for stage in settings.stages or [] if stage.name == TASK_STAGE]
        one_pass = PassTokens(
            _tokens_per_pass(settings, main_stages(settings, tasks, one_pass), corpora),
            _tokens_per_pass(settings, task_text, corpora) if task_text else 0,
        )
    settings = choose("train_tokens", default_budget(one_pass.main))
    settings = settings.replace(stages=expand_schedule(settings, tasks, one_pass))

    tokens = sum(sum(stage.tasks.values()) for stage in settings.stages or [])
    while batch_size > MIN_BATCH_SIZE and tokens < MIN_STEPS * batch_size * int(
        settings.seq_length
    ):
        batch_size //= 2
    settings = choose("batch_size", max(batch_size, 2 * ranks))

    names = corpora.names if corpora else corpus_names(settings)
    return settings, RunSpec(
        id=secrets.token_hex(8),
        start=StartSpec(),
        model=settings.section(ModelSettings),
        vocabulary=settings.section(VocabularySettings),
        optimizer=settings.section(OptimiserSettings),
        data=corpora.spec if corpora else DataSpec(split=[], train={}, valid={}, test={}),
        tasks={},
        eval_rows=settings.eval_rows,
        no_aux=settings.no_aux,
        final_mask_rate=settings.final_mask_rate,
        is_classifier=bool(settings.labels),
        automatic=chosen,
        stages=StageCompiler(settings, tasks, names).compile(),
    )


def _tokens_per_pass(settings: Settings, stages: list[StageSettings], corpora: Corpora) -> float:
    """Return the budget with which these stages read their first corpus exactly once."""
    first = next(iter(corpus_weights(settings, stages[0])))
    corpus = corpora.require(corpora.names[first])
    tokens = 0
    passes = 0.0
    for stage in stages:
        weights = corpus_weights(settings, stage)
        length = settings.of_stage(stage, "seq_length")
        budget = sum(stage.tasks.values())
        rows = budget / length * weights.get(first, 0) / sum(weights.values())
        tokens += budget
        passes += rows / corpus.window_count(length)
    return tokens / passes if passes else 0
