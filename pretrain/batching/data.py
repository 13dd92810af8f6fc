"""Joins a plan to its corpora: the batcher of its training rows, and its held-out sets."""

import logging
from dataclasses import dataclass

from data_utils.support.errors import UserError
from data_utils.support.options import format_count
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.batching.batcher import Batcher
from pretrain.planning.plan import Plan
from pretrain.planning.sources import Corpora
from pretrain.text.documents import Corpus
from pretrain.text.example import Vocabulary

log = logging.getLogger(__name__)

MANY_PASSES = 120  # Published recipes go up to 100, for a task's own text.


@dataclass
class Data:
    batcher: Batcher  # Builds the training rows.
    valid: dict[str, Corpus]
    test: dict[str, Corpus]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.batcher.vocabulary.tokenizer


def data_for(plan: Plan, corpora: Corpora, vocabulary: Vocabulary, steps_done: int = 0) -> Data:
    """Return the run's data, after checking that every remaining step has suitable text."""
    batcher = Batcher(corpora.train, plan.tasks, vocabulary, plan.spec.optimizer.seed)
    for step in plan.kinds_of_step():
        is_finished = step.offset.steps + step.stage.step_count <= steps_done
        for name in () if is_finished else step.stage.rows:
            need = batcher.unmet_need(step, corpora.require(name))
            if need:
                facts = corpora.train[name].store.manifest
                raise UserError(
                    f"{need}, and {name} has too few to train on ({step.stage.name}): it was read "
                    f"as {facts.documents:,} document(s) with {facts.sentences:,} sentence(s) in "
                    "all.\nIf that is wrong, set text_layout (`file` joins a file's lines into one "
                    "document, `lines` makes each line one) or presplit_sentences; else drop the "
                    "task."
                )
    return Data(batcher, corpora.valid, corpora.test)


def passes_over(plan: Plan, data: Data) -> dict[str, float]:
    """Return how often the run reads each of its corpora."""
    corpora = data.batcher.corpora
    passes = dict.fromkeys(corpora, 0.0)
    for stage in plan.spec.stages:
        for name, rows in stage.rows.items():
            if name in corpora:
                passes[name] += rows / corpora[name].window_count(stage.seq_length)
    return passes


def log_passes(plan: Plan, data: Data) -> None:
    for name, passes in passes_over(plan, data).items():
        size = _size(data.batcher.corpora[name])
        log.info(f"{name}: {size} for training; the run makes {passes:.3g} passes")
        if passes > MANY_PASSES:
            log.warning(
                f"{name} is read {passes:,.0f} times, and may be memorised. "
                "Set the budget in passes, as in --passes 10"
            )
    for name, corpus in [*data.valid.items(), *data.test.items()]:
        log.info(f"{name}: {_size(corpus)} held out")


def _size(corpus: Corpus) -> str:
    return f"{format_count(corpus.tokens)} tokens in {corpus.documents:,} documents"
