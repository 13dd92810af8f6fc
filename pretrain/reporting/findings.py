"""The evidence of a verdict: a sentence on each fine-tuned task, and on each held-out score."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from pretrain.reporting.measures import Measure
from pretrain.reporting.runs import one_line
from pretrain.tasks import MLM

Entry = dict[str, Any]  # one task's part of results.json
REFERENCES = {
    "majority": "the commonest answer",
    "tfidf": "TF-IDF",
    "dictionary": "a dictionary of the training entities",
    "bm25": "BM25",
    "fused": "its fusion with BM25",
}


class Heading(StrEnum):
    BETTER = "Better"
    WORSE = "Worse"
    FORGOTTEN = "Forgotten"
    KEPT = "Kept"
    NOISE = "Within the noise"
    UNSOUND = "Unsound"
    LEARNT = "Learnt"
    NOT_LEARNT = "Not learnt"
    NOT_COMPARED = "Not compared"


BY_SIGN = {1: Heading.BETTER, -1: Heading.WORSE, 0: Heading.NOISE}
BY_VERDICT = {"better": Heading.BETTER, "worse": Heading.WORSE}


@dataclass(frozen=True)
class Finding:
    heading: Heading
    subject: str  # a fine-tuned task, or a held-out set
    text: str
    beaten_by: tuple[str, ...] = ()  # the simple methods that score higher on that task


def subjects(findings: list[Finding], *headings: Heading) -> str:
    """Those of the findings under these headings, as a phrase."""
    return listed([finding.subject for finding in findings if finding.heading in headings])


def listed(names: list[str]) -> str:
    """As in "a, b and c"."""
    distinct = list(dict.fromkeys(map(one_line, names)))
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def judged_part(entry: Entry) -> tuple[str, Entry]:
    """A task is judged on its test set if it has one, since nothing was chosen on that."""
    return ("test", entry["test"]) if "test" in entry else ("dev", entry)


def of_fine_tuning(name: str, whole: Entry, baseline: str) -> Finding:
    part, entry = judged_part(whole)
    opening = f"{name}, {part} {_name_of_score(entry)}"
    gain = entry.get("gain")
    if gain and gain.get("reason"):
        return Finding(Heading.UNSOUND, name, f"{opening}: {gain['reason']}")
    if entry["score"] is None or (gain and gain["mean"] is None):
        text = f"{opening}: undefined, since fine-tuning diverged or gave one answer only"
        return Finding(Heading.UNSOUND, name, text)

    if gain:
        heading = BY_VERDICT.get(gain["verdict"], Heading.NOISE)
        text = f"{opening}: {_against(gain, baseline)}"
    else:
        heading = Heading.NOT_COMPARED
        text = f"{opening}: {100 * entry['score']:.1f}, with no baseline"
    for method, score in entry.get("references", {}).items():
        text += f"; {REFERENCES.get(method, method)} scores {100 * score:.1f}"
    beaten_by = [REFERENCES.get(method, method) for method in entry.get("beaten_by", [])]
    return Finding(heading, name, text, tuple(beaten_by))


def _name_of_score(entry: Entry) -> str:
    metrics = list(entry["metrics"])
    if "recall" in metrics:
        return "F1"
    return metrics[0] if len(metrics) == 1 or entry.get("kind") == "search" else "score"


def _against(gain: dict[str, Any], baseline: str) -> str:
    ours, theirs, mean, low, high = (
        100 * gain[key] for key in ("model", "baseline", "mean", "low", "high")
    )
    interval = f"95% interval {low:+.1f} to {high:+.1f}"
    if gain["seeds"] == 1:
        interval += "; one seed, so without the noise of fine-tuning"
    elif gain["seeds"]:
        interval += f"; {gain['seeds']} seeds"
    return f"{ours:.1f} against {theirs:.1f} for {baseline}, {mean:+.1f} ({interval})"


def change_in_words(now: Measure, earlier: Measure | None) -> str:
    change = now.over(earlier) if earlier else now.over_guess()
    origin = f"from {earlier.value:.3f} to " if earlier else ""
    noise = "noise not measured" if change.noise is None else f"noise ±{change.noise:.3f}"
    return f"{origin}{now.value:.3f} ({noise})"


def of_held_out(
    name: str, task: str, now: Measure, start: Measure | None, *, from_scratch: bool
) -> Finding:
    """`start` is the same measure before training, if the two can be compared."""
    text = f"{task} {now.metric} on {name}: {change_in_words(now, start)}"
    if now.note:
        text += f", {now.note}"
    guess = "guessing by frequency" if task == MLM else "a trivial guess"
    beats_guess = now.over_guess().sign > 0
    if not beats_guess:
        text += f", no better than {guess} ({now.baseline:.3f})"
    elif start and start.over_guess().sign < 0:
        text += f"; {guess} gives {now.baseline:.3f}"

    if start and now.over(start).sign < 0:
        heading = Heading.WORSE
    elif start and not start.new_head and (beats_guess or task == MLM):
        heading = BY_SIGN[now.over(start).sign]
    elif not beats_guess:
        heading = Heading.NOT_LEARNT
    elif from_scratch and task == MLM:
        heading = Heading.BETTER
    else:
        # A new head improves on its random start whether or not the encoder learns anything.
        heading = Heading.LEARNT
    return Finding(heading, f"'{name}'", text)
