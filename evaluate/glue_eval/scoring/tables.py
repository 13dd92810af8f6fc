"""The results as text, for the terminal."""

import textwrap
from collections.abc import Mapping
from typing import Any

from data_utils.support.console import table
from glue_eval.tasks import ENTITY_METRICS, TITLES

Entries = Mapping[str, Any]  # as in results.json
VERDICTS = {"better": "better", "worse": "worse", "unclear": "within the noise", None: "undefined"}


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{100 * value:.1f}"


def format_results(results: Mapping[str, Any]) -> str:
    """The tables of scores, the averages, the gains and the notes."""
    glue, own = results["tasks"], results["extra_tasks"]
    tests = {name: entry["test"] for name, entry in own.items() if "test" in entry}
    blocks = [_table("GLUE dev set", glue)] if glue else []
    if averages := [one for one in results["averages"].items() if one[1]["over"]]:
        blocks.append("\n".join(_average_line(name, one, glue) for name, one in averages))
    if own:
        blocks.append(_table("Your task, dev set" if tests else "Your task", own))
    if tests:
        blocks.append(_table("Your task, test set", tests))
    for name, entry in (own | tests).items():
        if len(entry.get("by_type", {})) > 1:
            blocks.append(
                _type_table(f"{name}, {'test' if name in tests else 'dev'} set", entry["by_type"])
            )
    if "baseline" in results:
        blocks.append(_gain_table(glue | own))
    if results["notes"]:
        wrap = textwrap.TextWrapper(
            120, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
        wrap.break_long_words = False
        blocks.append("\n".join(map(wrap.fill, results["notes"])))
    return "\n\n".join(blocks)


def _table(heading: str, entries: Entries) -> str:
    some = next(iter(entries.values()))
    seeds = [f"seed {seed['seed']}" for seed in some["seeds"]]
    header = [
        heading,
        "metric",
        "rows",
        *(["median", "std", *seeds] if len(seeds) > 1 else ["score"]),
    ]
    header += ["lr", "batch"] if some["lr"] else []
    rows = []
    for name, entry in entries.items():
        for number, (metric, value) in enumerate(entry["metrics"].items()):
            each = [
                percent(s["metrics"][metric]) + "!" * (s["collapsed"] or s["diverged"])
                for s in entry["seeds"]
            ]
            scores = (
                [percent(value), percent(entry["spread"][metric]["std"]), *each]
                if len(seeds) > 1
                else each
            )
            if number == 0:
                setting = [f"{entry['lr']:g}", entry["batch_size"]] if some["lr"] else []
                rows.append(
                    [TITLES.get(name, name), metric, f"{entry['rows']:,}", *scores, *setting]
                )
            else:
                rows.append(["", metric, "", *scores, *["", ""] * bool(some["lr"])])
    return table(header, rows, left=2)


def _type_table(heading: str, types: Entries) -> str:
    rows = [
        [kind, f"{one['mentions']:,}", *(percent(one[m]) for m in ENTITY_METRICS)]
        for kind, one in types.items()
    ]
    return table([heading, "mentions", *ENTITY_METRICS], rows)


def _gain_table(entries: Entries) -> str:
    rows = []
    for name, entry in entries.items():
        for role, one in (("dev", entry), ("test", entry.get("test"))):
            if gain := one and one["gain"]:
                mean, low, high = (
                    "" if gain[k] is None else f"{100 * gain[k]:+.1f}"
                    for k in ("mean", "low", "high")
                )
                figures = [
                    percent(gain["model"]),
                    percent(gain["baseline"]),
                    mean,
                    mean and f"{low} to {high}",
                ]
                rows.append([TITLES.get(name, name), role, *figures, VERDICTS[gain["verdict"]]])
    header = [
        "Mean score over seeds",
        "set",
        "model",
        "baseline",
        "gain",
        "95% interval",
        "verdict",
    ]
    return table(header, rows, left=2)


def _average_line(convention: str, one: Mapping[str, Any], entries: Entries) -> str:
    whose = {"leaderboard": "the leaderboard's", "bert_paper": "the BERT paper's"}[convention]
    line = f"Average by {whose} convention: {percent(one['score'])}"
    if one["missing"]:
        line += f" (over only {len(one['over'])} of its {len(one['over']) + len(one['missing'])} columns)"
    if any(entry["rows"] != entry["official_rows"] for entry in entries.values()):
        line += " (not on the official dev sets)"
    return line
