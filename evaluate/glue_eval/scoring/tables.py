"""The harness's results as Markdown, for the terminal and for a run's report."""

from collections.abc import Mapping
from typing import Any

from data_utils.support import markdown
from glue_eval.scoring.gain import Gain
from glue_eval.scoring.results import Results, SetResult
from glue_eval.tasks import TITLES

CONVENTION_OWNERS = {"leaderboard": "the leaderboard's", "bert_paper": "the BERT paper's"}


def percent(value: float | None, missing: str = "undefined") -> str:
    return missing if value is None else f"{100 * value:.1f}"


def interval(gain: Gain) -> str:
    """Format a gain's 95% interval in points. It is empty if there is none."""
    return " to ".join(f"{100 * end:+.1f}" for end in (gain.low, gain.high) if end is not None)


def verdict_in_words(gain: Gain) -> str:
    return "within the noise" if gain.verdict == "unclear" else gain.verdict or "unsound"


def format_results(results: Mapping[str, Any]) -> str:
    """Lay the content of results.json out for a terminal."""
    return markdown.to_text(results_markdown(Results.model_validate(results)))


def results_markdown(results: Results) -> str:
    """Return the scores, the averages, the comparisons and the notes."""
    own = results.extra_tasks
    tests = {name: entry.test for name, entry in own.items() if entry.test}
    judged = {name: entry.judged for name, entry in own.items()}
    reasons = [
        f"{TITLES.get(name, name)}, {role} set: the comparison is unsound; {entry.gain.reason}."
        for name, role, entry in results.sets()
        if entry.gain and entry.gain.reason
    ]
    return markdown.join(
        _metrics_table("GLUE dev set", results.tasks),
        *(_average(convention, results) for convention in results.averages),
        _metrics_table("Your task, dev set" if tests else "Your task", own),
        _metrics_table("Your task, test set", tests),
        *(
            class_table(f"{name}, {role} set", entry)
            for name, (role, entry) in judged.items()
            if len(entry.by_type) > 1 or entry.new_classes
        ),
        _comparison_table(results),
        markdown.bullets([*reasons, *results.notes]),
    )


def class_table(heading: str, entry: SetResult) -> str:
    """Return the scores of each class or entity type, weakest first."""
    classes = sorted((entry.by_class or entry.by_type).items(), key=lambda item: item[1]["f1"])
    rows = [
        [
            f"{name} (new)" if name in entry.new_classes else name,
            f"{scores.get('rows', scores.get('mentions')):,}",
            *(percent(scores[metric]) for metric in ("f1", "precision", "recall")),
        ]
        for name, scores in classes
    ]
    return markdown.table([heading, "labels", "F1", "precision", "recall"], rows)


def _metrics_table(heading: str, entries: Mapping[str, SetResult]) -> str:
    """Return a row for each metric of each set, and a column for each of several seeds."""
    rows = []
    for name, entry in entries.items():
        for metric, value in entry.metrics.items():
            row = {heading: TITLES.get(name, name), "metric": metric, "rows": f"{entry.rows:,}"}
            if len(entry.seeds) > 1:
                row |= {"median": percent(value), "std": percent(entry.spread[metric]["std"])}
            for seed in entry.seeds:
                column = f"seed {seed.seed}" if len(entry.seeds) > 1 else "score"
                row[column] = percent(seed.metrics[metric]) + "!" * (
                    seed.collapsed or seed.diverged
                )
            if entry.baseline:
                row["baseline"] = percent(entry.baseline.metrics[metric])
            if entry.lr:
                row |= {"lr": f"{entry.lr:g}", "batch": str(entry.batch_size)}
            rows.append(row)
    return markdown.table_of(rows, left=2)


def _comparison_table(results: Results) -> str:
    """Return each score beside the baseline's and those of the simple methods."""
    heading = "Mean score over seeds" if results.baseline else "Beside simple methods"
    rows = []
    for name, role, entry in results.sets():
        row = {heading: TITLES.get(name, name), "set": role, "model": percent(entry.score)}
        if gain := entry.gain:
            row |= {
                "model": percent(gain.model),
                "baseline": percent(gain.baseline),
                "gain": "" if gain.mean is None else f"{100 * gain.mean:+.1f}",
                "95% interval": interval(gain),
                "verdict": verdict_in_words(gain),
            }
        if entry.gain or entry.references:
            rows.append(row | {method: percent(bar) for method, bar in entry.references.items()})
    return markdown.table_of(rows, left=2)


def _average(convention: str, results: Results) -> str:
    average = results.averages[convention]
    covered, missing = len(average["over"]), len(average["missing"])
    line = f"Average by {CONVENTION_OWNERS[convention]} convention: {percent(average['score'])}"
    if missing:
        line += f" (over only {covered} of its {covered + missing} columns)"
    if any(entry.rows != entry.official_rows for entry in results.tasks.values()):
        line += " (not on the official dev sets)"
    return line if covered else ""
