"""`plan`: a run's stages, budgets and steps. It needs no data, unless a budget depends on it."""

import logging
from functools import partial

from data_utils.support.errors import UserError
from pretrain.batching.corpora import check_paths, open_corpora
from pretrain.commands.arguments import command_parser, parse, print_json
from pretrain.planning.fitting import fit
from pretrain.planning.plan import format_stages
from pretrain.planning.request import Request, make_tasks, resolve
from pretrain.planning.sources import corpus_names
from pretrain.planning.spec import PlanSummary, StageSpec, summarise
from pretrain.planning.stages import StageCompiler
from pretrain.training.start import Start

log = logging.getLogger(__name__)


def main(words: list[str]) -> None:
    parsed = parse(command_parser("plan", "Print a run's stages.", json_flag=True), words)
    stages = compile_stages(resolve(parsed.values))
    if parsed.options.json:
        print_json(summarise(stages))
    else:
        print(format_stages(stages))


def plan(settings: Request) -> PlanSummary:
    """A run's stages, budgets and steps, as `python -m pretrain plan --json` prints them."""
    return summarise(compile_stages(settings))


def compile_stages(request: Request) -> list[StageSpec]:
    if request.counts_passes or request.automatic or request.depends_on_start:
        request = _fitted(request)
    names = corpus_names(request)
    return StageCompiler(request, make_tasks(request), names).compile()


def _fitted(request: Request) -> Request:
    """The corpora are prepared for this, if they are there."""
    try:
        check_paths(request)
    except UserError as error:
        log.warning(f"This plan depends on the corpus, so it is for one of 10M tokens: {error}")
        return request
    start = Start.fetch(request, weights=False)
    request = request.suited_to(embedder=start.is_embedder)
    corpora = open_corpora(request, start.tokenizer)
    return fit(request, corpora.by_source, partial(start.size, request), {})[0]
