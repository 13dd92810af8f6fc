"""From settings to what batches are built from: a tokenizer, and the training and held-out parts of each corpus."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path

from data_utils.prepare import check_paths as check_source
from data_utils.prepare import prepare
from data_utils.store import Store, is_store
from data_utils.support.errors import UserError
from data_utils.support.options import format_count
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.batching.batcher import Batcher
from pretrain.planning import config
from pretrain.planning.plan import Plan
from pretrain.planning.schedule import TASK_STAGE, PassTokens
from pretrain.planning.settings import Settings
from pretrain.planning.stages import Source, Stage
from pretrain.tasks.base import Context
from pretrain.text.documents import FEW_DOCUMENTS, Corpus, split
from pretrain.text.example import Vocabulary

log = logging.getLogger(__name__)

MANY_PASSES = 120  # published recipes go up to 100, for a task's own text


@dataclass
class Data:
    batcher: Batcher  # of training rows
    valid: dict[str, Corpus]
    test: dict[str, Corpus]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.batcher.vocabulary.tokenizer


def named_sets(paths: list[str] | dict[str, list[str]], default_name: str) -> dict[str, Source]:
    named = paths if isinstance(paths, dict) else {default_name: paths} if paths else {}
    return {name: tuple(source) for name, source in named.items()}


def all_sources(settings: Settings, plan: Plan) -> list[Source]:
    held_out = [
        *named_sets(settings.valid_data, "").values(),
        *named_sets(settings.test_data, "").values(),
    ]
    return list(dict.fromkeys([*plan.sources, *held_out]))


def check_paths(settings: Settings, plan: Plan) -> None:
    """Name a missing corpus before any long work."""
    for source in all_sources(settings, plan):
        if not any(map(is_store, source)):
            check_source(source)
            for name in ("save", "cache_dir"):
                _refuse_within(source, name, getattr(settings, name))


def _refuse_within(source: Source, name: str, folder: str | None) -> None:
    """What a run writes among its text would be text the next time, and the run could not resume."""
    for path in source if folder else ():
        written, place = Path(str(folder)).resolve(), Path(path).expanduser().resolve()
        walked = written.is_relative_to(place) and not any(
            p.startswith(".") for p in written.relative_to(place).parts
        )
        if walked or ("**" in path and fnmatch(str(written / "metrics.jsonl"), str(place))):
            raise UserError(
                f"{name} is {folder}, inside the corpus {path}. Give a folder outside it."
            )


def split_shares(settings: Settings) -> list[float]:
    return [*(settings.split or ([1.0] if settings.valid_data else [99.0, 1.0])), 0.0, 0.0][:3]


def load_data(
    settings: Settings, plan: Plan, tokenizer: Tokenizer, resumed_keys: Sequence[str] = ()
) -> Data:
    """Prepare what is not yet cached, split it, set the tasks up, and refuse any that a corpus cannot serve."""
    stores = _stores(all_sources(settings, plan), settings, tokenizer, resumed_keys)
    train, valid, test = _split_all(stores, plan, split_shares(settings))
    for sets, given, default_name in (
        (valid, settings.valid_data, "valid"),
        (test, settings.test_data, "test"),
    ):
        for name, source in named_sets(given, default_name).items():
            sets[_unused(name, sets)] = _unseen(name, Corpus(stores[source]), list(train.values()))

    vocabulary = Vocabulary(tokenizer)
    context = Context(
        vocabulary,
        [part.store for part in train.values()],
        [stage.style for stage in plan.stages],
        settings.phrase_file,
        settings.cache_dir,
    )
    for task in plan.tasks.values():
        task.set_up(context)
    batcher = Batcher(train, plan.tasks, vocabulary, settings.seed)
    for step in plan.kinds_of_step():
        for source in step.stage.mix.sources:
            if need := batcher.unmet_need(step, train[source]):
                facts = stores[source].summary()
                raise UserError(
                    f"{need}, and {plan.name_of(source)} has too few to train on ({step.stage.name}): it was read as "
                    f"{facts['documents']:,} document(s) with {facts['sentences']:,} sentence(s) in all.\n"
                    "If that is wrong, set text_layout (`file` joins a file's lines into one document, `lines` makes "
                    "each line one) or presplit_sentences; else drop the task."
                )
    return Data(batcher, valid, test)


def measured(settings: Settings, tokenizer: Tokenizer) -> Settings:
    """The settings with `passes` and `task_passes` turned into tokens."""
    plan = Plan(settings)
    train, _, _ = _split_all(
        _stores(plan.sources, settings, tokenizer), plan, split_shares(settings), quiet=True
    )

    def one_pass(stages: list[Stage]) -> float:
        return (
            sum(stage.tokens for stage in stages)
            / passes_over(stages, train)[stages[0].mix.sources[0]]
        )

    main = list(
        takewhile(
            lambda stage: stage.name != TASK_STAGE and not stage.name.startswith("add-"),
            plan.stages,
        )
    )
    task = [stage for stage in plan.stages if stage.name == TASK_STAGE]
    return config.sized(
        settings, PassTokens(one_pass(main or plan.stages), one_pass(task) if task else 0)
    )


def _stores(
    sources: list[Source],
    settings: Settings,
    tokenizer: Tokenizer,
    resumed_keys: Sequence[str] = (),
) -> dict[Source, Store]:
    stores = {}
    for source in sources:
        stores[source], built = prepare(
            source, tokenizer, settings, settings.cache_dir
        )
        if built:
            log.info("%s", stores[source].describe())
    return stores


def _split_all(
    stores: dict[Source, Store], plan: Plan, shares: list[float], *, quiet: bool = False
) -> tuple[dict[Source, Corpus], dict[str, Corpus], dict[str, Corpus]]:
    """Where corpora overlap, the first one decides a document's side, so appending a corpus changes no earlier one."""
    train: dict[Source, Corpus] = {}
    valid: dict[str, Corpus] = {}
    test: dict[str, Corpus] = {}
    trained: list[Corpus] = []
    held_out: list[Corpus] = []
    for source in plan.sources:
        name, (own, *others) = plan.name_of(source), split(store := stores[source], shares)
        if len(store.hashes) >= FEW_DOCUMENTS:
            own, others = own.without(held_out), [part.without(trained) for part in others]
            trained.append(own)
            held_out += others
        elif any(part.tokens for part in others) and not quiet:
            message = "%s has under %d documents, so it is split by tokens, which may cut one in two. Or give valid_data."
            log.warning(message, name, FEW_DOCUMENTS)
        if not own.tokens:
            raise UserError(
                f"{name} is too small for its split. Set split to 1, and give valid_data."
            )
        train[source] = own
        for sets, part in zip((valid, test), others, strict=True):
            if part.tokens:
                sets[_unused(name, sets)] = part
    return train, valid, test


def passes_over(stages: list[Stage], corpora: Mapping[Source, Corpus]) -> dict[Source, float]:
    passes = dict.fromkeys(corpora, 0.0)
    for stage in stages:
        for source, rows in zip(stage.mix.sources, stage.mix.rows, strict=True):
            passes[source] += rows / corpora[source].window_count(stage.style.seq_length)
    return passes


def log_passes(plan: Plan, data: Data) -> None:
    passes = passes_over(plan.stages, data.batcher.corpora)
    for source, corpus in data.batcher.corpora.items():
        size = f"{format_count(corpus.tokens)} tokens in {corpus.documents:,} documents"
        log.info(
            "%s: %s for training; the run makes %.3g passes",
            plan.name_of(source),
            size,
            passes[source],
        )
        if passes[source] > MANY_PASSES:
            message = "%s is read %s times, and may be learnt by heart. Set the budget in passes, as in --passes 10"
            log.warning(message, plan.name_of(source), f"{passes[source]:,.0f}")
    for name, corpus in [*data.valid.items(), *data.test.items()]:
        log.info(
            "%s: %s tokens in %d documents held out",
            name,
            format_count(corpus.tokens),
            corpus.documents,
        )


def _unused(name: str, taken: dict[str, Corpus]) -> str:
    return _unused(f"{name}'", taken) if name in taken else name


def _unseen(name: str, held_out: Corpus, train: list[Corpus]) -> Corpus:
    unseen = held_out.without(train)
    if not unseen.tokens:
        raise UserError(
            f"every document of the held-out set '{name}' is also in train_data. Give other text."
        )
    if dropped := held_out.documents - unseen.documents:
        log.warning(
            "%d document(s) of '%s' are also in train_data, and are not scored", dropped, name
        )
    return unseen
