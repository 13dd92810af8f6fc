"""The corpora that a run's settings name, and their short names. Nothing here reads them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from pretrain.planning.settings import Settings, StageSettings

Source = tuple[str, ...]  # the paths that make one corpus
MOST_FOLDERS_IN_A_NAME = 8
DEFAULT_SPLIT = [99.0, 1.0]


def corpus_weights(settings: Settings, stage: StageSettings | None = None) -> dict[Source, float]:
    """The corpora of a stage, or else of the run, with their weights. The main one is first."""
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
    """The corpora of the stages before this one, by the square root of the tokens spent on each.

    A small corpus so gets more than its size would give it, without being read too often.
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
    """The weights with `others` added, so that these have that share of the total."""
    added = sum(weights.values()) * share / (1 - share)
    mixed = dict(weights)
    for source, weight in others.items():
        mixed[source] = mixed.get(source, 0) + added * weight / sum(others.values())
    return mixed


def stage_weights(settings: Settings) -> list[dict[Source, float]]:
    """`corpus_weights` for each stage. Settings that have no budget yet count as one stage."""
    if not settings.stages:
        return [corpus_weights(settings)]
    return [corpus_weights(settings, stage) for stage in settings.stages]


def training_sources(settings: Settings) -> list[Source]:
    """Every corpus that is trained on, in the order in which the stages bring them in."""
    return list(dict.fromkeys(source for stage in stage_weights(settings) for source in stage))


def named_sets(paths: list[str] | dict[str, list[str]], default_name: str) -> dict[str, Source]:
    """The sets of `valid_data` or `test_data`, by name."""
    if isinstance(paths, dict):
        return {name: tuple(source) for name, source in paths.items()}
    return {default_name: tuple(paths)} if paths else {}


def all_sources(settings: Settings) -> list[Source]:
    valid = named_sets(settings.valid_data, "valid").values()
    test = named_sets(settings.test_data, "test").values()
    return list(dict.fromkeys([*training_sources(settings), *valid, *test]))


def split_shares(settings: Settings) -> list[float]:
    """The shares of each corpus for training, validation and testing."""
    default = [1.0] if settings.valid_data else DEFAULT_SPLIT
    return _three(settings.split or default)


def own_splits(settings: Settings) -> dict[Source, list[float]]:
    """The shares of the corpora that are brought in by a stage with a split of its own."""
    splits: dict[Source, list[float] | None] = {}
    for stage in settings.stages or []:
        for source in corpus_weights(settings, stage):
            splits.setdefault(source, stage.split)
    return {source: _three(shares) for source, shares in splits.items() if shares}


def _three(shares: list[float]) -> list[float]:
    return [*shares, 0.0, 0.0][:3]


def extension_sources(settings: Settings) -> dict[Source, str]:
    """The new text of each stage that sets `replay`, with the stage's name."""
    found = {}
    for stage in settings.stages or []:
        own, *others = _own_weights(settings, stage)
        if stage.replay is not None and not others and own not in _earlier_weights(settings, stage):
            found[own] = str(stage.name)
    return found


def corpus_names(settings: Settings, known: Mapping[Source, str] = {}) -> dict[Source, str]:
    """The name of each training corpus. An extension's text has the name of its stage."""
    names = dict(known)
    for source, stage in extension_sources(settings).items():
        names.setdefault(source, unused_name(stage, names.values()))
    return name_sources(training_sources(settings), names)


def name_sources(sources: list[Source], named: Mapping[Source, str] = {}) -> dict[Source, str]:
    """A distinct short name for each. Those that are `named` already keep their names."""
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
    """It has no more of the machine's folders than it takes to tell it from the others."""
    for depth in range(1, MOST_FOLDERS_IN_A_NAME + 1):
        name = _path_ends(source, depth)
        if all(name != _path_ends(other, depth) for other in others):
            return name
    return _path_ends(source, 1)


def _path_ends(source: Source, depth: int) -> str:
    ends = ["/".join(Path(path).parts[-depth:]) for path in source[:2]]
    if len(source) > 2:
        ends.append(str(len(source) - 2))
    return "+".join(ends)
