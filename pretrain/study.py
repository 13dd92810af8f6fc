"""`compare`: runs variants of a base config over several seeds, at equal tokens on the same text."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any

from data_utils.support.errors import UserError
from data_utils.support.files import build_once, write_json
from data_utils.support.options import CommaList, Section, find_config, read_config, setting, validate
from data_utils.support.ranks import rank
from glue_eval import harness
from pretrain.batching.corpora import all_sources, check_paths, load_data, split_shares
from pretrain.handoff import glue_settings
from pretrain.planning import config
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.reporting import comparison
from pretrain.run import train_until
from pretrain.training.start import Origin
from pretrain.training.stopping import Stopper

log = logging.getLogger(__name__)

START = "start"  # the folder of the untouched model


class Study(Section):
    base: str | dict[str, Any] = setting({}, "a config's name, or its settings in place")
    variants: dict[str, dict[str, Any] | None] = setting(
        ..., "each variant's changes; the first is the reference", min_length=1
    )
    seeds: Annotated[list[int], CommaList] = setting([1, 2, 3], "each variant is run once with each", min_length=1)
    save: str | None = setting(None, "the study's folder")
    glue: dict[str, Any] | None = setting(None, "as in a run's config; by default, the base's")

    def base_values(self) -> dict[str, Any]:
        values = config.read_file(self.base) if isinstance(self.base, str) else self.base
        return values | {key: value for key in ("save", "glue") if (value := getattr(self, key)) is not None}


def read_study(name: str | None) -> Study:
    if name is None:
        raise UserError("compare needs a study file, as in --config study.yaml.")
    study = validate(Study, read_config(path := find_config(name, config.PACKAGED)))
    for variant, changes in study.variants.items():
        if taken := (changes or {}).keys() & {"save", "seed", "glue"}:
            raise UserError(f"the variant {variant} sets {min(taken)}, which the study sets for all. Leave it out.")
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
    base = study.base_values() | flags
    if not base.get("save"):
        raise UserError("the study needs a folder. Give save, as in --save runs/study.")
    folder, seeds = Path(base["save"]).expanduser().absolute(), list(dict.fromkeys(study.seeds))
    runs = {
        name: [_settings(base | (changes or {}) | flags, name, seed, folder) for seed in seeds]
        for name, changes in study.variants.items()
    }
    _check_fair({name: each[0] for name, each in runs.items()})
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

    folders = {name: [Path(str(settings.save)) for settings in each] for name, each in runs.items()}
    samples = comparison.collect(folders, start_scores)
    write_json(folder / "comparison.json", {"format_version": 1, "seeds": seeds, "samples": samples})
    write_report([each[0] for each in folders.values()], folder / "report.html")
    return comparison.format_comparison(samples)


def _settings(values: dict[str, Any], name: str, seed: int, folder: Path) -> Settings:
    values = values | {"seed": seed, "save": str(folder / name / f"seed-{seed}")}
    if values.get("glue") is not None:
        values["glue"] = {"seeds": [seed]} | values["glue"]  # so the spread over runs takes in fine-tuning's own
    try:
        return config.resolve(values)
    except UserError as error:
        raise UserError(f"the variant {name}: {error}") from None


def _check_fair(variants: dict[str, Settings]) -> None:
    plans = {name: Plan(settings) for name, settings in variants.items()}
    (reference, first), *others = plans.items()
    check_paths(variants[reference], first)

    def text(name: str) -> object:
        return set(all_sources(variants[name], plans[name])), split_shares(variants[name])

    def rounding(plan: Plan) -> int:
        return sum(stage.step_tokens * len(stage.entries) for stage in plan.stages)

    for name, plan in others:
        if abs(plan.tokens - first.tokens) > max(rounding(plan), rounding(first)):
            raise UserError(
                f"{name} trains on {plan.tokens:,} tokens and {reference} on {first.tokens:,}. Make them equal."
            )
        if text(name) != text(reference):
            raise UserError(f"{name} and {reference} read different text. A study compares variants on the same data.")


def _score_start(settings: Settings, block: dict[str, Any] | None, seeds: list[int], folder: Path) -> dict[str, Any]:
    """The fine-tuning results of the model that the first run started from."""
    if block is None:
        return {}

    def save_start(draft: Path) -> None:
        from backbones.loading import save_model

        plan = Plan(settings)
        start = Origin.find(settings, plan)
        load_data(settings, plan, start.tokenizer)  # some heads take their size from the data
        save_model(start.model(settings.replace(task_embeddings=False), plan).encoder.model, start.tokenizer, draft)

    log.info("\n== the starting model")
    build_once(folder / "model", save_start)
    _, glue = glue_settings({"seeds": seeds} | block, settings.cache_dir)
    return harness.evaluate(glue.model_copy(update={"model": str(folder / "model"), "save": str(folder / "glue")}))
