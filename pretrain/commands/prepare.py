"""`prepare`: builds a run's token stores in advance, and shows how its files were read."""

from data_utils.prepare import prepare
from pretrain.batching.corpora import check_paths
from pretrain.commands.arguments import parse, print_json
from pretrain.commands.usage import command_parser
from pretrain.planning.loading import validate_settings
from pretrain.planning.sources import all_sources, corpus_weights, training_sources
from pretrain.training.start import Start


def main(words: list[str]) -> None:
    parsed = parse(command_parser("prepare", "Build a run's token stores.", json_flag=True), words)
    settings = validate_settings(parsed.values, needs_budget=False)
    check_paths(settings)
    tokenizer = Start.fetch(settings, weights=False).tokenizer
    own = corpus_weights(settings.replace(replay_data=[]))
    main_sources = list(own) if settings.train_data else training_sources(settings)
    task_text = [tuple(settings.task_data)] if settings.task_data else []
    sources = dict.fromkeys([*main_sources, *all_sources(settings), *task_text])
    prepared = {
        source: prepare(source, tokenizer, settings, settings.cache_dir) for source in sources
    }
    if not parsed.options.json:
        for store, built in prepared.values():
            print(store.describe())
            print("" if built else "(found in the cache)\n")
        return

    summaries = {
        source: store.summary() | {"built": built} for source, (store, built) in prepared.items()
    }
    main_summaries = [summaries[source] for source in main_sources]
    first = main_summaries[0]
    counts = [key for key, value in first.items() if type(value) is int]
    totals = {key: sum(summary[key] for summary in main_summaries) for key in counts}
    built = any(summary["built"] for summary in main_summaries)
    print_json(first | totals | {"built": built, "stores": list(summaries.values())})
