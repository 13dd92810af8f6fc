"""Fits a request to its model and corpus: `auto` becomes numbers, and passes become tokens."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pretrain.planning.request import Request, make_tasks
from pretrain.planning.schedule import TASK_STAGE, PassTokens, main_stages
from pretrain.planning.settings import StageSettings
from pretrain.planning.sources import Source, corpus_weights
from pretrain.text.documents import Corpus

# The rate falls as a power of the width, through the usual rates for BERT-Tiny and BERT-base.
TINY_WIDTH, TINY_LR = 128, 1e-3
LR_EXPONENT = 1.67
SMALL_WIDTH = 384  # Up to this width a model gets short rows and small steps.
SMALL_SHAPE, LARGE_SHAPE = (32, 128), (64, 256)  # rows in a step, and tokens in a row
FEWEST_ROWS, FEWEST_STEPS = 8, 200  # The batch shrinks to the first to give the second.
PASSES, MOST_PASSES = 3, 10
SMALL_BUDGET = 3_000_000  # A small corpus gets more passes, up to so many tokens.
LARGEST_BUDGET = 1_000_000_000


class ModelSize(NamedTuple):
    width: int
    positions: int  # the longest row that it takes


def fit(
    request: Request,
    corpora: Mapping[Source, Corpus],
    model_size: Callable[[], ModelSize],
    chosen_before: Mapping[str, int | float],
    ranks: int = 1,
) -> tuple[Request, dict[str, int | float]]:
    """The request with numbers throughout, and what its `auto` settings came to.

    A run that goes on keeps what was `chosen_before`, so a later recipe cannot change it.
    """
    chosen = {name: chosen_before[name] for name in request.automatic if name in chosen_before}
    lacking = set(request.automatic) - chosen.keys()

    def choose(name: str, value: int | float) -> None:
        if name in lacking:
            chosen[name] = value

    size = model_size() if lacking else ModelSize(TINY_WIDTH, request.seq_length)
    rows, length = SMALL_SHAPE if size.width <= SMALL_WIDTH else LARGE_SHAPE
    choose("lr", float(f"{TINY_LR * min(TINY_WIDTH / size.width, 1) ** LR_EXPONENT:.1e}"))
    choose("blend_cost", request.blend_cost)
    choose("seq_length", min(length, size.positions))
    request = request.replace(seq_length=chosen.get("seq_length", request.seq_length))

    schedule = request.schedule_as_given
    main = main_stages(schedule, make_tasks(request), PassTokens())
    task = [stage for stage in request.stages or [] if stage.name == TASK_STAGE]
    one_pass = PassTokens(
        _tokens_of_one_pass(request, main, corpora),
        _tokens_of_one_pass(request, task, corpora) if task else 0,
    )
    choose("train_tokens", budget_for(one_pass.main))
    if "train_tokens" in chosen:
        schedule = schedule.model_copy(update={"train_tokens": chosen["train_tokens"]})
    request = request.with_schedule(schedule, one_pass)

    tokens = sum(sum(stage.tasks.values()) for stage in request.stages or [])
    while rows > FEWEST_ROWS and tokens < FEWEST_STEPS * rows * request.seq_length:
        rows //= 2
    choose("batch_size", max(rows, 2 * ranks))
    shape = {name: chosen[name] for name in ("lr", "batch_size", "blend_cost") if name in chosen}
    return request.replace(**shape), chosen


def budget_for(one_pass: float) -> int:
    """The tokens to spend on a corpus, given those of one pass over it."""
    least = min(MOST_PASSES * one_pass, SMALL_BUDGET)
    return round(min(max(PASSES * one_pass, least), LARGEST_BUDGET))


def _tokens_of_one_pass(
    request: Request, stages: list[StageSettings], corpora: Mapping[Source, Corpus]
) -> float:
    """The budget with which these stages read their first corpus once, beside any others."""
    first = next(iter(corpus_weights(request, stages[0])))
    tokens = 0
    passes = 0.0
    for stage in stages:
        weights = corpus_weights(request, stage)
        length = request.of_stage(stage, "seq_length")
        budget = sum(stage.tasks.values())
        rows = budget / length * weights.get(first, 0) / sum(weights.values())
        tokens += budget
        passes += rows / corpora[first].window_count(length)
    return tokens / passes if passes else 0
