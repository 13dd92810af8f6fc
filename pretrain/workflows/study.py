"""A study: a config's variants, trained over several seeds on equal tokens and scored alike.

Variants that differ in masking, row length, batch size or `eval_rows` are scored again from their
checkpoints, on rows of the shortest length with 15% of the tokens masked one by one. Variants with
another tokenizer or other task options get separate columns, and only their fine-tuning scores are
compared.
"""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from data_utils.support import markdown, ownership
from data_utils.support.errors import UserError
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
from glue_eval.scoring.results import Results
from pretrain.batching.corpora import check_paths
from pretrain.planning.loading import merged, validate_settings
from pretrain.planning.settings import FineTuningSettings, Settings
from pretrain.planning.sources import Source, named_sets, split_shares, training_sources
from pretrain.planning.spec import RunSpec, StageSpec
from pretrain.storage import upgrade
from pretrain.storage.config import PACKAGED, load_settings, read_file
from pretrain.storage.exporting import read_choice
from pretrain.storage.metrics import START, Line
from pretrain.storage.run_folder import RunFolder
from pretrain.text.documents import Corpus
from pretrain.text.example import RowFormat
from pretrain.training.late_scores import local_engine
from pretrain.training.setup import OneProcess, compile_stages, set_up
from pretrain.training.start import Start
from pretrain.training.stopping import Stopper
from pretrain.verdict.runs import RunView
from pretrain.verdict.study_table import Variant, collect, study_markdown
from pretrain.workflows.finetune import baseline_folder, harness_settings
from pretrain.workflows.losses import unsplit_corpus
from pretrain.workflows.pipeline import train_until

log = logging.getLogger(__name__)

COMMON_BATCH_SIZE = 32  # The masks depend on it, so all runs that are scored again share one.


class Study(Section):
    """The keys of a study file."""

    base: str | dict[str, Any] = setting({}, "a config's name, or its settings in place")
    variants: dict[str, dict[str, Any] | None] = setting(
        ..., "each variant's changes; the first is the reference", min_length=1
    )
    seeds: Annotated[list[int], CommaList] = setting(
        [1, 2, 3], "each variant is run once with each", min_length=1
    )
    save: str | None = setting(None, "the study's folder")
    glue: dict[str, Any] | None = setting(None, "as in a run's config; by default, the base's")

    def base_values(self) -> dict[str, Any]:
        values = read_file(self.base) if isinstance(self.base, str) else self.base
        return values | self.model_dump(include={"save", "glue"}, exclude_none=True)


def read_study(name: str | None) -> Study:
    if name is None:
        raise UserError("compare needs a study file, as in --config study.yaml.")
    path = find_config(name, PACKAGED)
    study = validate(Study, read_config(path))
    for variant, changes in study.variants.items():
        for key in (changes or {}).keys() & {"save", "seed", "glue", "score_on"}:
            raise UserError(
                f"the variant {variant} sets {key}, which the study sets for all. Leave it out."
            )
        if variant == START or not re.fullmatch(r"\w[\w+.-]*", variant):
            raise UserError(
                f"rename the variant '{variant}': it names a folder, "
                f"and '{START}' is the untouched model's."
            )
    if isinstance(study.base, str) and (path.parent / study.base).is_file():
        return study.model_copy(update={"base": str(path.parent / study.base)})
    return study


def run_study(study: Study, flags: dict[str, Any]) -> str | None:
    """Run or resume a study. Rank 0 returns its table, and the other ranks None.

    `flags` are settings for all variants.
    """
    if "seed" in flags:
        raise UserError("a study has several seeds. Set seeds in its file, in place of --seed.")
    base = merged(study.base_values(), flags)
    if not base.get("save"):
        raise UserError("the study needs a folder. Give save, as in --save runs/study.")
    folder = Path(base["save"]).expanduser().absolute()
    seeds = list(dict.fromkeys(study.seeds))
    runs = {
        name: [
            _run_settings(merged(merged(base, own or {}), flags), name, seed, folder)
            for seed in seeds
        ]
        for name, own in study.variants.items()
    }
    _check_fair({name: seeded[0] for name, seeded in runs.items()})
    upgrade.adopt_run(folder)
    ownership.require_ours(folder / "comparison.json", folder / "report.html")

    first = next(iter(runs.values()))[0]
    stopper = Stopper(first.time_limit)
    for name, seeded in runs.items():
        for settings in seeded:
            log.info("\n== %s, seed %d", name, settings.seed)
            train_until(stopper, settings)
    blocks = [settings.glue for settings in next(iter(runs.values())) if settings.glue]
    glue_seeds = list(dict.fromkeys(seed for block in blocks for seed in block.seeds))
    start_scores = _score_start(first, glue_seeds, folder)
    if rank():
        return None

    from pretrain.verdict.report import write_report

    variants, how_scored = _scored_alike(runs)
    samples = collect(variants, start_scores)
    record = {"format_version": 1, "seeds": seeds, "samples": samples}
    ownership.write_json(folder / "comparison.json", record)
    text = study_markdown(samples, how_scored)
    first_seeds = [variant.runs[0].folder.path for variant in variants.values()]
    write_report(first_seeds, folder / "report.html", text)
    return markdown.to_text(text)


def _run_settings(values: dict[str, Any], name: str, seed: int, folder: Path) -> Settings:
    """Return the settings of one run of a variant."""
    values = values | {"seed": seed, "save": str(folder / name / f"seed-{seed}")}
    try:
        settings = validate_settings(values)
    except UserError as error:
        raise UserError(f"the variant {name}: {error}") from None
    if settings.glue is None and not settings.score_on:
        return settings
    block = settings.glue or FineTuningSettings()
    if block.baseline not in (None, START):
        raise UserError("glue: a study's baseline is its starting model. Leave baseline out.")
    # Each run is fine-tuned with its own seed, so that the spread includes fine-tuning's noise.
    # The starting model is scored once for all runs.
    seeds = block.seeds if "seeds" in block.model_fields_set else [seed]
    return settings.replace(glue=block.model_copy(update={"seeds": seeds, "baseline": None}))


def _check_fair(variants: dict[str, Settings]) -> None:
    """Refuse variants that differ in their token budget or their held-out text."""
    reference, first = next(iter(variants.items()))
    tokens, rounding = {}, {}
    for name, settings in variants.items():
        check_paths(settings)
        stages = compile_stages(settings)
        tokens[name] = sum(stage.tokens for stage in stages)
        rounding[name] = sum(stage.step_tokens * len(stage.steps) for stage in stages)
        if abs(tokens[name] - tokens[reference]) > max(rounding[name], rounding[reference]):
            raise UserError(
                f"{name} trains on {tokens[name]:,} tokens and {reference} on "
                f"{tokens[reference]:,}. Make them equal."
            )
        if _named_sets(settings) != _named_sets(first):
            raise UserError(
                f"{name} and {reference} hold out different text. "
                "Give valid_data and test_data in base."
            )
        if _training_text(settings) != _training_text(first) and not first.valid_data:
            raise UserError(
                f"{name} and {reference} train on different text, so a split would hold out "
                "different text for each. Give valid_data in base, for all to be scored on."
            )
    if len(set(map(_training_text, variants.values()))) > 1:
        _unseen_by_all(list(variants.values()), Start.fetch(first, weights=False).tokenizer)


def _named_sets(settings: Settings) -> list[dict[str, Source]]:
    return [named_sets(settings.valid_data, "valid"), named_sets(settings.test_data, "test")]


def _training_text(settings: Settings) -> object:
    return frozenset(training_sources(settings)), tuple(split_shares(settings))


def _validation_key(settings: Settings, spec: RunSpec) -> object:
    rows = spec.stages[0].style, spec.final_mask_rate, spec.eval_rows, settings.phrase_file
    sizes = tuple(dict.fromkeys(stage.batch_size for stage in spec.stages))
    return rows, sizes, _training_text(settings)


def _unseen_by_all(variants: list[Settings], tokenizer: Tokenizer) -> list[dict[str, Corpus]]:
    """Return the validation and test sets, without the documents that any variant trains on."""
    trained = [
        unsplit_corpus(source, tokenizer, settings)
        for settings in variants
        for source in training_sources(settings)
    ]

    def unseen(name: str, source: Source) -> Corpus:
        corpus = unsplit_corpus(source, tokenizer, variants[0]).without(trained, near_copies=True)
        if not corpus.tokens:
            raise UserError(
                f"the variants train on every document of the held-out set '{name}'. "
                "Give other text."
            )
        return corpus

    return [
        {name: unseen(name, source) for name, source in sets.items()}
        for sets in _named_sets(variants[0])
    ]


def _scored_alike(runs: dict[str, list[Settings]]) -> tuple[dict[str, Variant], str]:
    """Return the runs, validated again if their own validations differ, and a note on that.

    A model's loss under whole-word masking, say, is higher than the same model's under token
    masking, so such scores would tell variants apart that are the same.
    """
    variants = {
        name: Variant([RunView(str(settings.save)) for settings in seeded])
        for name, seeded in runs.items()
    }
    firsts = [seeded[0] for seeded in runs.values()]
    specs = [variant.runs[0].spec for variant in variants.values()]
    _mark_tasks_apart(variants)
    if len(set(map(_validation_key, firsts, specs))) == 1:
        return variants, ""

    style = RowFormat(min(spec.stages[0].seq_length for spec in specs))
    rows = max(spec.eval_rows for spec in specs)
    for name, variant in variants.items():
        log.info("\n== %s, scored as all others", name)
        for run in variant.runs:
            run.lines = list(_scored_again(run, firsts, rows, style))
    return variants, (
        f"The variants validate in different ways, so all were scored again on the same text: "
        f"{rows} rows of {style.seq_length} tokens, with {style.mask_rate:.0%} of the tokens "
        "masked one by one."
    )


def _mark_tasks_apart(variants: dict[str, Variant]) -> None:
    """Give a task its own column in a variant with another tokenizer or other options."""
    first_to_use: dict[str, dict[object, str]] = {}  # By task, then by how it is measured.
    for name, variant in variants.items():
        run = variant.runs[0]
        tokenizer = Tokenizer(run.folder.model).key
        for task, task_spec in run.spec.tasks.items():
            ways = first_to_use.setdefault(task, {})
            first = ways.setdefault((tokenizer, str(task_spec.options)), name)
            if first != next(iter(ways.values())):
                variant.apart[task] = first


def _scored_again(
    view: RunView, variants: list[Settings], rows: int, style: RowFormat
) -> Iterator[Line]:
    """Validate the start, the stage ends and the final model, and yield them as log lines."""
    from pretrain.training.validation import Validator

    run = set_up(load_settings(view.folder.config), view.folder.find_past(None), OneProcess())
    if len(set(map(_training_text, variants))) > 1:
        run.data.valid, run.data.test = _unseen_by_all(variants, run.data.tokenizer)
    last = view.exported_step or 0
    choice = read_choice(view.folder.model)
    first = run.plan.stages[0]
    stage = StageSpec.for_scoring(
        style, COMMON_BATCH_SIZE, first.micro_batch_size or first.batch_size
    )

    def engines() -> Iterator[tuple[int, Any]]:
        yield 0, local_engine(Start.fetch(run.settings), run.settings, run.plan.tasks)
        for saved in view.checkpoints:
            step = saved.progress.step
            if step == last or (step < last and saved.progress.ends_stage):
                share = choice.blend if choice and step == last else None
                start = Start.resuming(saved, run.settings)
                yield step, local_engine(start, run.settings, run.plan.tasks, share)

    for step, engine in engines():
        validator = Validator.of_plan(run.plan, run.data, engine, rows, stage)
        for scores in validator.run(with_test=step == last):
            yield {
                "split": scores.split,
                "set": scores.name,
                "step": step,
                "metrics": scores.metrics,
            }


def _score_start(settings: Settings, seeds: list[int], study: Path) -> Results:
    """Fine-tune and score the model that the first run started from."""
    run = RunFolder(str(settings.save))
    glue = harness_settings(settings)
    if glue is None or (rank() and not run.model.exists()):  # A node may not see rank 0's disk.
        return Results()
    log.info("\n== the starting model")
    model = baseline_folder(run, settings.cache_dir, study / START / "model", copy=True)
    save = study / START / "glue"
    glue = glue.model_copy(update={"seeds": seeds, "model": str(model), "save": str(save)})
    return Results.model_validate(harness.evaluate(glue))
