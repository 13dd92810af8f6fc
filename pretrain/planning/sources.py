"""The corpora that a run's settings name, and their short names. Nothing here reads them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from pretrain.planning.settings import Settings, StageSettings

Source = tuple[str, ...]  # the paths that make one corpus
MOST_FOLDERS_IN_A_NAME = 8


def corpus_weights(settings: Settings, stage: StageSettings | None = None) -> dict[Source, float]:
    """The corpora of a stage, or else of the run, with their weights. The main one is first."""
    given = settings.of_stage(stage, "train_data") if stage else settings.train_data
    weights: dict[Source, float]
    if isinstance(given, dict):
        weights = {(path,): weight for path, weight in given.items()}
    else:
        weights = {tuple(given): 1.0}
    if settings.replay_data:
        replay = tuple(settings.replay_data)
        odds = settings.replay_share / (1 - settings.replay_share)
        weights[replay] = weights.get(replay, 0) + sum(weights.values()) * odds
    return weights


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
    default = [1.0] if settings.valid_data else [99.0, 1.0]
    return [*(settings.split or default), 0.0, 0.0][:3]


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
