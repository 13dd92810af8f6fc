"""The corpora that a run's settings name, and their short names. Nothing here reads them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from data_utils.support.errors import UserError
from pretrain.planning.settings import Settings, StageSettings
from pretrain.planning.spec import DataSpec
from pretrain.text.documents import Corpus

Source = tuple[str, ...]  # The paths that make up one corpus.
MAX_NAME_DEPTH = 8
DEFAULT_SPLIT = [99.0, 1.0]


@dataclass
class Corpora:
    """A run's opened corpora, by name. One whose text and token store are both gone is absent."""

    spec: DataSpec
    names: dict[Source, str]  # Of the training corpora.
    train: dict[str, Corpus] = field(default_factory=dict)
    valid: dict[str, Corpus] = field(default_factory=dict)
    test: dict[str, Corpus] = field(default_factory=dict)

    def require(self, name: str) -> Corpus:
        """Return a training corpus, or explain that it is lost."""
        if name not in self.train:
            paths = ", ".join(self.spec.train[name].paths)
            raise UserError(
                f"the text of '{name}' ({paths}) is missing or has changed, and its token store "
                "is no longer in the cache. Restore the text or, to extend a finished run "
                "without it, give --replay 0."
            )
        return self.train[name]


def corpus_weights(settings: Settings, stage: StageSettings | None = None) -> dict[Source, float]:
    """Return the corpora of a stage, or of the run, with their weights. The main one is first."""
    weights = _own_weights(settings, stage)
    if stage and stage.replay:
        weights = _mixed(weights, _earlier_weights(settings, stage), stage.replay)
    if settings.replay_data:
        weights = _mixed(weights, {tuple(settings.replay_data): 1}, settings.replay_share)
    return weights


def _own_weights(settings: Settings, stage: StageSettings | None) -> dict[Source, float]:
    given = settings.of_stage(stage, "train_data") if stage else settings.train_data
    if isinstance(given, dict):
        return {(path,): weight for path, weight in given.items()}
    return {tuple(given): 1.0}


def _earlier_weights(settings: Settings, stage: StageSettings) -> dict[Source, float]:
    """Weight the corpora of earlier stages by the square root of the tokens spent on each.

    This upsamples a small corpus without repeating it too often.
    """
    tokens: dict[Source, float] = defaultdict(float)
    for earlier in settings.stages or []:
        if earlier.name == stage.name:
            break
        weights = _own_weights(settings, earlier)
        budget = max(sum(earlier.tasks.values()), 1) * (1 - (earlier.replay or 0))
        for source, weight in weights.items():
            tokens[source] += budget * weight / sum(weights.values())
    return {source: math.sqrt(count) for source, count in tokens.items()}


def _mixed(
    weights: dict[Source, float], others: dict[Source, float], share: float
) -> dict[Source, float]:
    """Add `others` to the weights, scaled so that they make up `share` of the total."""
    added = sum(weights.values()) * share / (1 - share)
    mixed = dict(weights)
    for source, weight in others.items():
        mixed[source] = mixed.get(source, 0) + added * weight / sum(others.values())
    return mixed


def stage_weights(settings: Settings) -> list[dict[Source, float]]:
    """Return `corpus_weights` for each stage. Settings with no budget count as one stage."""
    if not settings.stages:
        return [corpus_weights(settings)]
    return [corpus_weights(settings, stage) for stage in settings.stages]


def training_sources(settings: Settings) -> list[Source]:
    """Return every training corpus, in the order in which the stages introduce them."""
    return list(dict.fromkeys(source for stage in stage_weights(settings) for source in stage))


def named_sets(paths: list[str] | dict[str, list[str]], default_name: str) -> dict[str, Source]:
    """Return the sets of `valid_data` or `test_data`, by name."""
    if isinstance(paths, dict):
        return {name: tuple(source) for name, source in paths.items()}
    return {default_name: tuple(paths)} if paths else {}


def all_sources(settings: Settings) -> list[Source]:
    valid = named_sets(settings.valid_data, "valid").values()
    test = named_sets(settings.test_data, "test").values()
    return list(dict.fromkeys([*training_sources(settings), *valid, *test]))


def split_shares(settings: Settings) -> list[float]:
    """Return the shares of each corpus for training, validation and testing."""
    default = [1.0] if settings.valid_data else DEFAULT_SPLIT
    return _pad_split(settings.split or default)


def own_splits(settings: Settings) -> dict[Source, list[float]]:
    """Return the splits of the corpora that are introduced by a stage with its own `split`."""
    splits: dict[Source, list[float] | None] = {}
    for stage in settings.stages or []:
        for source in corpus_weights(settings, stage):
            splits.setdefault(source, stage.split)
    return {source: _pad_split(shares) for source, shares in splits.items() if shares}


def _pad_split(shares: list[float]) -> list[float]:
    return [*shares, 0.0, 0.0][:3]


def extension_sources(settings: Settings) -> dict[Source, str]:
    """Return the new text of each stage that sets `replay`, with the stage's name."""
    found = {}
    for stage in settings.stages or []:
        own, *others = _own_weights(settings, stage)
        if stage.replay is not None and not others and own not in _earlier_weights(settings, stage):
            found[own] = str(stage.name)
    return found


def corpus_names(settings: Settings, known: Mapping[Source, str] = {}) -> dict[Source, str]:
    """Name each training corpus. The text of an extension is named after its stage."""
    names = dict(known)
    for source, stage in extension_sources(settings).items():
        names.setdefault(source, unused_name(stage, names.values()))
    return name_sources(training_sources(settings), names)


def name_sources(sources: list[Source], named: Mapping[Source, str] = {}) -> dict[Source, str]:
    """Give each source a distinct short name, keeping those in `named`."""
    names = dict(named)
    for source in sources:
        if source not in names:
            others = [other for other in sources if other != source]
            names[source] = unused_name(_short_name(source, others), names.values())
    return {source: names[source] for source in sources}


def unused_name(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    while name in taken:
        name += "'"
    return name


def _short_name(source: Source, others: list[Source]) -> str:
    """Return the shortest path suffix that distinguishes a source from the others."""
    for depth in range(1, MAX_NAME_DEPTH + 1):
        name = _path_ends(source, depth)
        if all(name != _path_ends(other, depth) for other in others):
            return name
    return _path_ends(source, 1)


def _path_ends(source: Source, depth: int) -> str:
    ends = ["/".join(Path(path).parts[-depth:]) for path in source[:2]]
    if len(source) > 2:
        ends.append(str(len(source) - 2))
    return "+".join(ends)
