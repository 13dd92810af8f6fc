"""The harness's command line."""

import argparse
import logging
from collections.abc import Sequence
from typing import Any

from data_utils.support.console import run_command
from data_utils.support.options import Parser
from glue_eval.config import GlueSettings, load_settings

log = logging.getLogger(__name__)

DESCRIPTION = """Fine-tune and score a transformers encoder on GLUE, or on your own labelled files.

  python -m glue_eval --config glue-quick.yaml --model runs/wiki --save runs/wiki-glue
  python -m glue_eval --model runs/bio --baseline START --extra-tasks data/ner --save runs/ner

Finished trials are kept in --save, so the same command resumes where it stopped.
torchrun shares them among its ranks."""
COMMON_FLAGS = (
    *("config", "model", "save", "baseline", "tasks", "extra_tasks", "data_dir", "label_key"),
    *("lr", "max_epochs", "seeds", "keep_models", "device"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(_run, arguments)


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    parser = Parser("python -m glue_eval", DESCRIPTION, COMMON_FLAGS, usage="%(prog)s [options]")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A .yaml or jiant-style .conf file, or a packaged one's name",
    )
    # Older launchers pass this flag.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parser.add_settings(GlueSettings)
    flags = vars(parser.parse_args([argument for argument in arguments if argument != "--"]))
    del flags["local_rank"]
    return flags


def _run(arguments: Sequence[str]) -> None:
    settings = load_settings(**parse_flags(arguments))

    from glue_eval.harness import evaluate
    from glue_eval.scoring.tables import format_results

    results = evaluate(settings)
    if results:
        print(format_results(results))
        log.info("The results and predictions are in %s", settings.save)
