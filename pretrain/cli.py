"""The command line. Results go to standard output; progress and logs go to standard error."""

import argparse
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from data_utils.prepare import prepare
from data_utils.support.console import run_command
from data_utils.support.errors import UserError, suggest
from data_utils.support.options import Parser, find_config
from data_utils.support.ranks import rank, world_size
from glue_eval.scoring.tables import format_results
from pretrain import evaluation, study
from pretrain.batching.corpora import all_sources, check_paths, load_data
from pretrain.check import check
from pretrain.handoff import export
from pretrain.planning import config
from pretrain.planning.plan import Plan
from pretrain.planning.settings import SECTIONS, Settings
from pretrain.planning.stages import weighted_sources
from pretrain.reporting import examples
from pretrain.reporting.outcome import format_outcome
from pretrain.run import train, with_budgets
from pretrain.storage.resumption import Changed
from pretrain.training.start import Origin
from pretrain.training.stopping import Stopped

log = logging.getLogger(__name__)

USAGE = """\
Continual multi-task pretraining for BERT-style encoders.

  python -m pretrain [--config FILE] [settings]      train; the same command again resumes
  python -m pretrain plan     [settings] [--json]    stages, budgets and steps; needs no data
  python -m pretrain check    [settings] [--json]    a few real steps, and what the whole run will cost
  python -m pretrain prepare  [settings] [--json]    build the token stores ahead of a run
  python -m pretrain examples [settings] [--count N] what the model sees for each task, with labels
  python -m pretrain export   RUN_OR_CHECKPOINT --to DIR [--best] [--blend A]
  python -m pretrain evaluate MODEL [MODEL ...] --valid-data TEXT    held-out MLM loss, on the same rows and masks
  python -m pretrain report   RUN [RUN ...]          one self-contained HTML page
  python -m pretrain compare  --config study.yaml    variants x seeds at equal tokens, one table

Settings come from the defaults, then the file, then flags. Try the demo: python -m pretrain --config stage.yaml"""
ANY_BUDGET = "1B"  # for the commands that look at data and train nothing


def main(arguments: list[str] | None = None) -> int:
    return run_command(_dispatch, arguments)


def _dispatch(words: list[str]) -> int | None:
    if not words:
        raise UserError(f"say what to do.\n\n{USAGE}")
    if words[0].startswith("-"):
        return _train(words)
    if words[0] not in COMMANDS:
        raise UserError(f"unknown command '{words[0]}'.{suggest(words[0], COMMANDS)}")
    return COMMANDS[words[0]](words[1:])


def _parse(
    parser: Parser,
    words: list[str],
    read: Callable[[str | None, dict[str, Any]], dict[str, Any]] = config.read_file,
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The command's own options, the file's raw settings, and those of the flags."""
    own = {action.dest for action in parser._actions} | {"config"}
    # The file and the task modules come first, since a module's tasks bring flags of their own.
    early = Parser("", add_help=False)
    for flag in ("--config", "--save", "--load"):
        early.add_argument(flag)
    early.add_argument("--train-data", "--train_data", nargs="+")
    early.add_argument("--stages", nargs="+")
    early.add_argument("--task-modules", "--task_modules", nargs="+", default=argparse.SUPPRESS)
    first, _ = early.parse_known_args(words)
    values = read(first.config, vars(first))
    config.load_task_modules(values | vars(first))

    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file, or the name of a packaged one"
    )
    for section in (*SECTIONS, config.task_options_section()):
        parser.add_settings(section, section.__doc__)
    options = parser.parse_args(words)
    return options, values, {key: value for key, value in vars(options).items() if key not in own}


def _parser(command: str, description: str, *, json_flag: bool = False) -> Parser:
    parser = Parser(
        f"python -m pretrain {command}".strip(), description, usage="%(prog)s [options]"
    )
    if json_flag:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _without_budget(values: dict[str, Any]) -> Settings:
    return config.resolve(
        values
        if values.get("stages") or values.get("passes")
        else {"train_tokens": ANY_BUDGET} | values
    )


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))


def _stoppable(work: Callable[[], object]) -> int | None:
    """Do the work; if it stops early, say so and give its exit status."""
    try:
        work()
    except Stopped as stopped:
        if rank() == 0:
            print(stopped, file=sys.stderr)
        return stopped.exit_status
    return None


def _train(words: list[str]) -> int | None:
    _, values, flags = _parse(_parser("", USAGE), words)
    settings = config.resolve(config.merged(values, flags))

    def work() -> None:
        try:
            train(settings)
        except Changed as changed:
            if not changed.checkpoint:
                raise
            command = _branch_command(words, changed.checkpoint, Path(str(settings.save)))
            raise UserError(
                f"{changed.cause}\nUndo that to resume, or go on in a branch:\n  {command}"
            ) from None
        if rank() == 0:
            print(
                format_outcome(
                    Path(str(settings.save)), format_results if settings.glue is not None else None
                )
            )

    return _stoppable(work)


def _branch_command(words: list[str], checkpoint: str, run: Path) -> str:
    ours = Parser("", add_help=False)
    for flag in ("--save", "--load"):
        ours.add_argument(flag)
    new = next(
        folder for n in count(2) if not (folder := run.with_name(f"{run.name}-{n}")).exists()
    )
    ranks = os.environ.get("LOCAL_WORLD_SIZE", str(world_size()))
    launcher = ["torchrun", "--nproc-per-node", ranks] if world_size() > 1 else ["python"]
    others = ours.parse_known_args(words)[1]
    return shlex.join(
        [*launcher, "-m", "pretrain", *others, "--load", checkpoint, "--save", str(new)]
    )


def _plan(words: list[str]) -> None:
    options, values, flags = _parse(_parser("plan", "Print a run's stages.", json_flag=True), words)
    plan = Plan(with_budgets(config.resolve(config.merged(values, flags))))
    plan.warn()
    if options.json:
        _print_json(plan.to_json())
    else:
        print(plan)


def _check(words: list[str]) -> None:
    options, values, flags = _parse(
        _parser("check", "Try a run's steps; write nothing.", json_flag=True), words
    )
    forecast = check(config.resolve(config.merged(values, flags)))
    if rank() == 0:
        print(
            json.dumps(asdict(forecast), indent=2, ensure_ascii=False) if options.json else forecast
        )


def _prepare(words: list[str]) -> None:
    options, values, flags = _parse(
        _parser("prepare", "Build a run's token stores.", json_flag=True), words
    )
    settings = _without_budget(config.merged(values, flags))
    plan = Plan(settings)
    check_paths(settings, plan)
    tokenizer = Origin.find(settings, plan, weights=False).tokenizer
    main_sources = (
        list(weighted_sources(settings.train_data)) if settings.train_data else plan.sources
    )
    sources = dict.fromkeys([*main_sources, *all_sources(settings, plan)])
    prepared = {
        source: prepare(source, tokenizer, settings, settings.cache_dir) for source in sources
    }
    if not options.json:
        print(
            "\n\n".join(
                store.describe() + ("" if built else "\n(found in the cache)")
                for store, built in prepared.values()
            )
        )
        return
    stores = {
        source: store.summary() | {"built": built} for source, (store, built) in prepared.items()
    }
    main = [stores[source] for source in main_sources]
    totals = {
        key: sum(one[key] for one in main) for key, value in main[0].items() if type(value) is int
    }
    _print_json(
        main[0]
        | totals
        | {"built": any(one["built"] for one in main), "stores": list(stores.values())}
    )


def _examples(words: list[str]) -> None:
    parser = _parser("examples", "Show examples as the model gets them.", json_flag=True)
    parser.add_argument(
        "--count", type=int, default=2, metavar="N", help="examples for each task (default: 2)"
    )
    options, values, flags = _parse(parser, words)
    if options.count < 1:
        raise UserError("--count should be 1 or more.")
    settings = _without_budget(config.merged(values, flags))
    plan = Plan(settings)
    check_paths(settings, plan)
    data = load_data(settings, plan, Origin.find(settings, plan, weights=False).tokenizer)
    shown = examples.by_task(plan, data.batcher, options.count)
    if options.json:
        _print_json(shown)
    else:
        print(examples.format_examples(plan, shown))


def _export(words: list[str]) -> None:
    parser = _parser("export", "Write a checkpoint as a folder for stock transformers.")
    parser.add_argument(
        "source", metavar="RUN_OR_CHECKPOINT", help="a checkpoint, or a run for its newest one"
    )
    parser.add_argument("--to", required=True, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--task", help="with task embeddings: the task whose vector is folded in (default: mlm)"
    )
    parser.add_argument(
        "--best", action="store_true", help="the run's checkpoint with the lowest validation loss"
    )
    parser.add_argument(
        "--blend",
        type=float,
        metavar="A",
        help="A x these weights + (1 - A) x those it started from",
    )
    options = parser.parse_args(words)
    print(
        export(
            options.source, options.to, task=options.task, best=options.best, blend=options.blend
        )
    )


def _report(words: list[str]) -> None:
    parser = _parser("report", "Write one self-contained page about a run, or several overlaid.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument(
        "--to",
        type=Path,
        metavar="FILE",
        help="the page to write (default: report.html in the first run)",
    )
    options = parser.parse_args(words)
    from pretrain.reporting.report import write_report

    print(write_report(options.runs, options.to))


def _compare(words: list[str]) -> int | None:
    parser = _parser(
        "compare",
        "Run a study. Settings given as flags hold for all its variants; --save is its folder.",
    )
    options, _, flags = _parse(
        parser, words, lambda name, early: study.read_study(name).base_values(early)
    )

    log.info("Reading the study from %s", find_config(options.config, config.PACKAGED))

    def work() -> None:
        if text := study.compare(study.read_study(options.config), flags):
            print(text)

    return _stoppable(work)


COMMANDS: dict[str, Callable[[list[str]], int | None]] = {
    "plan": _plan,
    "check": _check,
    "prepare": _prepare,
    "examples": _examples,
    "export": _export,
    "evaluate": evaluation.command,
    "report": _report,
    "compare": _compare,
}
