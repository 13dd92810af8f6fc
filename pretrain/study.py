"""`compare`: runs variants of a base config over several seeds, at equal tokens, and scores all in the same way."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from data_utils.support.errors import UserError
from data_utils.support.files import write_json
from data_utils.support.options import (
    CommaList,
    Section,
    find_config,
    read_config,
    setting,
    validate,
)
from data_utils.support.ranks import rank
from data_utils.tokenizing.tokenizer import Tokenizer
from glue_eval import harness
from pretrain.batching.corpora import check_paths, load_data, named_sets, split_shares
from pretrain.evaluation import engine_alone, whole_corpus
from pretrain.handoff import glue_settings, untouched_model
from pretrain.planning import config
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.planning.stages import Source, Stage
from pretrain.reporting import comparison
from pretrain.reporting.runs import ShownRun
from pretrain.run import train_until, with_budgets
from pretrain.storage import checkpoint
from pretrain.storage.history import START, Line, Results
from pretrain.storage.run_folder import RunFolder
from pretrain.text.documents import Corpus
from pretrain.text.example import RowFormat
from pretrain.training.start import Origin
from pretrain.training.stopping import Stopper

log = logging.getLogger(__name__)

BATCH_SIZE = 32  # where all runs are scored again; the masks depend on it


class Study(Section):
    base: str | dict[str, Any] = setting({}, "a config's name, or its settings in place")
    variants: dict[str, dict[str, Any] | None] = setting(
        ..., "each variant's changes; the first is the reference", min_length=1
    )
    seeds: Annotated[list[int], CommaList] = setting(
        [1, 2, 3], "each variant is run once with each", min_length=1
    )
    save: str | None = setting(None, "the study's folder")
    glue: dict[str, Any] | None = setting(None, "as in a run's config; by default, the base's")

    def base_values(self, flags: Mapping[str, Any] = {}) -> dict[str, Any]:
        where = {
            "save": flags.get("save") or self.save
        }  # a study keeps the packaged recipe that it began with
        values = config.read_file(self.base, where) if isinstance(self.base, str) else self.base
        return values | {
            key: value for key in ("save", "glue") if (value := getattr(self, key)) is not None
        }


def read_study(name: str | None) -> Study:
    if name is None:
        raise UserError("compare needs a study file, as in --config study.yaml.")
    study = validate(Study, read_config(path := find_config(name, config.PACKAGED)))
    for variant, changes in study.variants.items():
        if taken := (changes or {}).keys() & {"save", "seed", "glue"}:
            raise UserError(
                f"the variant {variant} sets {min(taken)}, which the study sets for all. Leave it out."
            )
        if variant == START or not re.fullmatch(r"\w[\w+.-]*", variant):
            raise UserError(
                f"rename the variant '{variant}': it names a folder, and '{START}' is the untouched model's."
            )
    beside = path.parent / str(study.base)
    if isinstance(study.base, str) and beside.is_file():
        return study.model_copy(update={"base": str(beside)})
    return study


def compare(study: Study, flags: dict[str, Any]) -> str | None:
    """Do what is not yet done of the study. Rank 0 returns its table."""
    if "seed" in flags:
        raise UserError("a study has several seeds. Set seeds in its file, in place of --seed.")
    base = config.merged(study.base_values(flags), flags)
    if not base.get("save"):
        raise UserError("the study needs a folder. Give save, as in --save runs/study.")
    folder, seeds = Path(base["save"]).expanduser().absolute(), list(dict.fromkeys(study.seeds))
    for begun in sorted(folder.glob("*/seed-*/run.json"))[
        :1
    ]:  # so that all its runs define the tasks alike
        base = {
            "task_edition": RunFolder(begun.parent).record()["settings"].get("task_edition", 1)
        } | base
    values = {
        name: config.merged(config.merged(base, own or {}), flags)
        for name, own in study.variants.items()
    }
    runs = {
        name: [_settings(own, name, seed, folder) for seed in seeds] for name, own in values.items()
    }
    _check_fair({name: with_budgets(each[0]) for name, each in runs.items()})
    first = next(iter(runs.values()))[0]
    stopper = Stopper(first.time_limit)
    for name, each in runs.items():
        for settings in each:
            log.info("\n== %s, seed %d", name, settings.seed)
            train_until(stopper, settings)
    start_scores = _score_start(first, base.get("glue"), seeds, folder / START)
    if rank():
        return None

    from pretrain.reporting.report import write_report

    variants, how_scored = _on_one_yardstick(runs)
    samples = comparison.collect(variants, start_scores)
    write_json(
        folder / "comparison.json", {"format_version": 1, "seeds": seeds, "samples": samples}
    )
    text = comparison.format_comparison(samples, how_scored)
    write_report(
        [variant.runs[0].folder.path for variant in variants.values()], folder / "report.html", text
    )
    return text


def _settings(values: dict[str, Any], name: str, seed: int, folder: Path) -> Settings:
    values = values | {"seed": seed, "save": str(folder / name / f"seed-{seed}")}
    if values.get("glue") is not None:
        if values["glue"].get("baseline") not in (None, START):
            raise UserError("glue: a study's baseline is its starting model. Leave baseline out.")
        # Each run's own seed, so that the spread over runs takes in fine-tuning's. The start is scored once for all.
        values["glue"] = {"seeds": [seed]} | values["glue"] | {"baseline": None}
    try:
        return config.resolve(values)
    except UserError as error:
        raise UserError(f"the variant {name}: {error}") from None


def _check_fair(variants: dict[str, Settings]) -> None:
    plans = {name: Plan(settings) for name, settings in variants.items()}
    reference, first = next(iter(variants.items()))

    def rounding(plan: Plan) -> int:
        return sum(stage.step_tokens * len(stage.entries) for stage in plan.stages)

    for name, plan in plans.items():
        settings, tokens = variants[name], plans[reference].tokens
        check_paths(settings, plan)
        if abs(plan.tokens - tokens) > max(rounding(plan), rounding(plans[reference])):
            raise UserError(
                f"{name} trains on {plan.tokens:,} tokens and {reference} on {tokens:,}. Make them equal."
            )
        if _named_sets(settings) != _named_sets(first):
            raise UserError(
                f"{name} and {reference} hold out different text. Give valid_data and test_data in base."
            )
        if _training_text(settings) != _training_text(first) and not first.valid_data:
            raise UserError(
                f"{name} and {reference} train on different text, so a split would hold out different text for each. "
                "Give valid_data in base, for all to be scored on."
            )
    if not _all_alike(variants.values(), _training_text):
        _unseen_by_all(
            list(variants.values()), Origin.find(first, plans[reference], weights=False).tokenizer
        )


def _all_alike(variants: Iterable[Settings], aspect: Callable[[Settings], object]) -> bool:
    first, *others = map(aspect, variants)
    return all(other == first for other in others)


def _named_sets(settings: Settings) -> list[dict[str, Source]]:
    return [named_sets(settings.valid_data, "valid"), named_sets(settings.test_data, "test")]


def _training_text(settings: Settings) -> object:
    return set(Plan(settings).sources), split_shares(settings)


def _way_of_validating(settings: Settings) -> object:
    plan = Plan(settings)
    sizes = list(dict.fromkeys(stage.batch_size for stage in plan.stages))
    return (
        plan.validation_format,
        sizes,
        settings.eval_rows,
        settings.phrase_file,
        _training_text(settings),
    )


def _unseen_by_all(variants: list[Settings], tokenizer: Tokenizer) -> list[dict[str, Corpus]]:
    """The validation and test sets, without the documents that any variant's training text has."""
    trained = [
        whole_corpus(source, tokenizer, one) for one in variants for source in Plan(one).sources
    ]

    def unseen(name: str, source: Source) -> Corpus:
        if not (corpus := whole_corpus(source, tokenizer, variants[0]).without(trained)).tokens:
            raise UserError(
                f"the variants train on every document of the held-out set '{name}'. Give other text."
            )
        return corpus

    return [
        {name: unseen(name, source) for name, source in sets.items()}
        for sets in _named_sets(variants[0])
    ]


def _on_one_yardstick(runs: dict[str, list[Settings]]) -> tuple[dict[str, comparison.Variant], str]:
    """The runs' own validations where these are alike, and new ones where not; and a note that says which."""
    variants = {
        name: comparison.Variant([ShownRun(str(one.save)) for one in each])
        for name, each in runs.items()
    }
    firsts = {name: _as_run(variant.runs[0]) for name, variant in variants.items()}
    measured: dict[str, dict[object, str]] = {}  # for each task, who first measured it in each way
    for name, variant in variants.items():
        tokenizer = Tokenizer(variant.runs[0].folder.model).key
        for task_name, task in Plan(firsts[name]).tasks.items():
            ways = measured.setdefault(task_name, {})
            way = tokenizer, task.options.model_dump_json(), firsts[name].task_edition
            if ways.setdefault(way, name) != next(iter(ways.values())):
                variant.apart[task_name] = ways[way]
    if _all_alike(firsts.values(), _way_of_validating):
        return variants, ""

    stages = [Plan(settings).stages[0] for settings in firsts.values()]
    like = replace(
        stages[0],
        style=RowFormat(min(stage.style.seq_length for stage in stages)),
        batch_size=BATCH_SIZE,
    )
    rows = max(settings.eval_rows for settings in firsts.values())
    for name, variant in variants.items():
        log.info("\n== %s, scored as all others", name)
        for run in variant.runs:
            run.lines = list(_scored_again(run, list(firsts.values()), rows, like))
    return variants, (
        f"The variants validate in different ways, so all were scored again on the same text: {rows} rows of "
        f"{like.style.seq_length} tokens, with {like.style.mask_rate:.0%} of the tokens masked one by one."
    )


def _as_run(run: ShownRun) -> Settings:
    return config.load_settings(run.folder.config)


def _scored_again(
    run: ShownRun, variants: list[Settings], rows: int, like: Stage
) -> Iterator[Line]:
    """Validations of the start, the stage ends and the final model, as the run's log would have them."""
    from pretrain.training.validation import Validator

    settings = _as_run(run)
    plan, last = Plan(settings), run.exported_step or 0
    ends = [one for one in checkpoint.whole(run.folder.checkpoints) if one.progress.step <= last]
    origins = [
        Origin.find(settings, plan, one)
        for one in ends
        if one.progress.ends_stage or one.progress.step == last
    ]
    data = load_data(settings, plan, origins[-1].tokenizer)
    if not _all_alike(variants, _training_text):
        data.valid, data.test = _unseen_by_all(variants, data.tokenizer)
    like = replace(
        like, micro_batch_size=plan.stages[0].micro_batch_size or plan.stages[0].batch_size
    )
    for origin, saved in [
        (Origin.find(settings, plan), None),
        *((one, one.checkpoint) for one in origins),
    ]:
        step, stage = (saved.progress.step, saved.progress.stage) if saved else (0, "")
        validator = Validator(plan, data, engine_alone(origin, settings, plan), rows, like)
        for scores in validator.run(with_test=step == last) or []:
            where = {
                "split": scores.split,
                "set": scores.name,
                "step": step,
                "stage": stage,
                "ends_stage": step > 0,
            }
            yield where | {"metrics": scores.metrics}


def _score_start(
    settings: Settings, block: dict[str, Any] | None, seeds: list[int], folder: Path
) -> Results:
    """The fine-tuning results of the model that the first run started from."""
    run = RunFolder(str(settings.save))
    if block is None or (rank() and not run.model.exists()):  # a node that cannot see rank 0's disk
        return {}
    log.info("\n== the starting model")
    model = untouched_model(run, settings, folder / "model", copy=True)
    _, glue = glue_settings({"seeds": seeds} | block | {"baseline": None}, settings.cache_dir)
    return harness.evaluate(
        glue.model_copy(update={"model": str(model), "save": str(folder / "glue")})
    )
