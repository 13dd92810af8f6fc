"""The results as text, for the terminal."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from data_utils.support.console import table
from glue_eval.tasks import TITLES

Entries = Mapping[str, Any]  # as in results.json
VERDICTS = {"unclear": "within the noise", None: "undefined"}


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{100 * value:.1f}"


def format_results(results: Mapping[str, Any]) -> str:
    """The tables of scores, the averages, the gains and the notes."""
    glue, own = results["tasks"], results["extra_tasks"]
    tests = {name: entry["test"] for name, entry in own.items() if "test" in entry}
    blocks = [_table("GLUE dev set", glue)] if glue else []
    averages = {name: one for name, one in results["averages"].items() if one["over"]}
    if averages:
        blocks.append("\n".join(_average_line(name, one, glue) for name, one in averages.items()))
    if own:
        blocks.append(_table("Your task, dev set" if tests else "Your task", own))
    if tests:
        blocks.append(_table("Your task, test set", tests))
    for name, entry in (own | tests).items():
        if len(entry.get("by_type", {})) > 1:
            blocks.append(
                _type_table(f"{name}, {'test' if name in tests else 'dev'} set", entry["by_type"])
            )
    if any(entry.get("references") for entry in (glue | own).values()):
        blocks.append(_reference_table(glue | own))
    notes = results["notes"]
    if "baseline" in results:
        blocks.append(_gain_table(glue | own))
        notes = [*_reasons(glue | own), *notes]
    if notes:
        wrap = textwrap.TextWrapper(
            120, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
        wrap.break_long_words = False
        blocks.append("\n".join(map(wrap.fill, notes)))
    return "\n\n".join(blocks)


def _table(heading: str, entries: Entries) -> str:
    """A row for each metric of each set, with a column for each seed if there are several."""
    fullest = max(entries.values(), key=lambda entry: (len(entry["seeds"]), bool(entry["lr"])))
    seeds = [f"seed {seed['seed']}" for seed in fullest["seeds"]]
    figures = ["median", "std", *seeds] if len(seeds) > 1 else ["score"]
    header = [heading, "metric", "rows", *figures, *(["lr", "batch"] if fullest["lr"] else [])]
    rows = []
    for name, entry in entries.items():
        for number, (metric, value) in enumerate(entry["metrics"].items()):
            scores = [_seed_cell(seed, metric) for seed in entry["seeds"]]
            if len(scores) > 1:
                scores = [percent(value), percent(entry["spread"][metric]["std"]), *scores]
            row = ["", metric, "", *scores]
            if number == 0:
                setting = [f"{entry['lr']:g}", entry["batch_size"]] if entry["lr"] else []
                row = [TITLES.get(name, name), metric, f"{entry['rows']:,}", *scores, *setting]
            rows.append(row + [""] * (len(header) - len(row)))
    return table(header, rows, left=2)


def _seed_cell(seed: Mapping[str, Any], metric: str) -> str:
    mark = "!" if seed["collapsed"] or seed["diverged"] else ""
    return percent(seed["metrics"][metric]) + mark


def _type_table(heading: str, types: Entries) -> str:
    metrics = ["f1", "precision", "recall"]
    rows = [
        [name, f"{one['mentions']:,}", *(percent(one[metric]) for metric in metrics)]
        for name, one in types.items()
    ]
    return table([heading, "mentions", *metrics], rows)


def _sets(entries: Entries) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """The title, the role and the entry of each dev and test set."""
    for name, entry in entries.items():
        yield TITLES.get(name, name), "dev", entry
        if "test" in entry:
            yield name, "test", entry["test"]


def _reference_table(entries: Entries) -> str:
    """Each score beside those of the simple methods, and which of these beat it."""
    sets = [one for one in _sets(entries) if one[2].get("references")]
    methods = list(dict.fromkeys(method for _, _, entry in sets for method in entry["references"]))
    rows = []
    for title, role, entry in sets:
        found = entry["references"]
        scores = [percent(found[method]) if method in found else "" for method in methods]
        rows.append([title, role, percent(entry["score"]), *scores, ", ".join(entry["beaten_by"])])
    return table(["Beside simple methods", "set", "model", *methods, "beaten by"], rows, left=2)


def _reasons(entries: Entries) -> Iterator[str]:
    for title, role, entry in _sets(entries):
        if entry["gain"].get("reason"):
            yield f"{title}, {role} set: the comparison is unsound; {entry['gain']['reason']}."


def _gain_table(entries: Entries) -> str:
    rows = []
    for title, role, entry in _sets(entries):
        gain = entry["gain"]
        mean = "" if gain["mean"] is None else f"{100 * gain['mean']:+.1f}"
        interval = ""
        if gain["low"] is not None:
            interval = f"{100 * gain['low']:+.1f} to {100 * gain['high']:+.1f}"
        scores = [percent(gain["model"]), percent(gain["baseline"])]
        rows.append(
            [title, role, *scores, mean, interval, VERDICTS.get(gain["verdict"], gain["verdict"])]
        )
    header = ["Mean score over seeds", "set", "model", "baseline", "gain", "95% interval"]
    return table([*header, "verdict"], rows, left=2)


def _average_line(convention: str, one: Mapping[str, Any], entries: Entries) -> str:
    whose = {"leaderboard": "the leaderboard's", "bert_paper": "the BERT paper's"}[convention]
    line = f"Average by {whose} convention: {percent(one['score'])}"
    if one["missing"]:
        columns = len(one["over"]) + len(one["missing"])
        line += f" (over only {len(one['over'])} of its {columns} columns)"
    if any(entry["rows"] != entry["official_rows"] for entry in entries.values()):
        line += " (not on the official dev sets)"
    return line
