"""Puts comparisons into words: a `Finding` for each fine-tuned task and each held-out score."""

from collections.abc import Iterable

from glue_eval.scoring.gain import Gain
from glue_eval.scoring.results import SetResult
from glue_eval.scoring.tables import interval, percent
from pretrain.tasks import MLM
from pretrain.verdict.measures import Measure, noise
from pretrain.verdict.verdict import Finding, Heading

METHODS = {
    "majority": "the commonest answer",
    "tfidf": "TF-IDF",
    "dictionary": "a dictionary of the training entities",
    "bm25": "BM25",
    "dense": "search by its vectors alone",
    "fused": "its fusion with BM25",
}
HEADINGS = {"better": Heading.BETTER, "worse": Heading.WORSE, "unclear": Heading.NOISE}


def listed(names: Iterable[str]) -> str:
    """Join distinct names as in "a, b and c"."""
    distinct = list(dict.fromkeys(names))
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def from_gain(subject: str, text: str, gain: Gain) -> Finding:
    """Return a finding whose heading is the gain's verdict."""
    heading = HEADINGS.get(gain.verdict or "", Heading.UNSOUND)
    return Finding(heading=heading, subject=subject, text=text, gain=gain)


def scores_of(name: str, dev: SetResult) -> str:
    """State a model's score on a task, beside those of the simple methods."""
    opening, references = _opening_and_references(name, dev)
    return f"{opening}: {percent(dev.judged[1].score)}{references}"


def _opening_and_references(name: str, dev: SetResult) -> tuple[str, str]:
    role, entry = dev.judged
    metrics = list(entry.metrics)
    metric = metrics[0] if len(metrics) == 1 or entry.kind == "search" else "score"
    if entry.kind == "classification" and metrics == ["accuracy", "macro_f1"]:
        metric = "score (the mean of accuracy and macro F1)"
    opening = f"{name}, {role} {'F1' if 'recall' in metrics else metric}"
    references = "".join(
        f"; {METHODS.get(method, method)} scores {percent(score)}"
        for method, score in entry.references.items()
        if (method, score) != ("fused", entry.score)  # The system that is served is that fusion.
    )
    return opening, references


def of_task(name: str, dev: SetResult, baseline: str) -> Finding:
    """Describe the harness's result on a task. `baseline` names the other model in words."""
    entry = dev.judged[1]
    opening, references = _opening_and_references(name, dev)
    gain = entry.gain
    if not gain:
        text = f"{opening}: {percent(entry.score)}, with no baseline{references}"
        return Finding(heading=Heading.NOT_COMPARED, subject=name, text=text)
    if gain.reason or gain.mean is None:
        return from_gain(name, f"{opening}: {gain.reason or 'undefined'}", gain)
    seeds = {0: "", 1: "; one seed, so without the noise of fine-tuning"}
    text = (
        f"{opening}: {percent(gain.model)} against {percent(gain.baseline)} for {baseline}, "
        f"{100 * gain.mean:+.1f} (95% interval {interval(gain)}"
        f"{seeds.get(gain.seeds, f'; {gain.seeds} seeds')}){references}"
    )
    return from_gain(name, text, gain)


def of_change(name: str, opening: str, now: Measure, earlier: Measure | None) -> Finding:
    """Compare a score on the set `name` with an earlier one, or else with a trivial guess."""
    gain = now.gain_over(earlier)
    origin = f"from {earlier.value:.3f} to " if earlier else ""
    evidence = gain.reason or f"noise ±{noise(gain)}"
    return from_gain(name, f"{opening}: {origin}{now.value:.3f} ({evidence})", gain)


def of_held_out(
    name: str, task: str, now: Measure, start: Measure | None, *, from_scratch: bool
) -> Finding:
    """Describe a task's score on a held-out set. `start` is the comparable score at step 0."""
    finding = of_change(name, f"{task} {now.metric} on {name}", now, start)
    if finding.heading == Heading.UNSOUND:
        return finding
    if now.note:
        finding.text += f", {now.note}"
    guess = "guessing by frequency" if task == MLM else "a trivial guess"
    beats_guess = now.gain_over().verdict == "better"
    if not beats_guess:
        finding.text += f", no better than {guess} ({now.baseline:.3f})"
    elif start and start.gain_over().verdict == "worse":
        finding.text += f"; {guess} gives {now.baseline:.3f}"

    had_head = start is not None and not start.new_head
    if (start and finding.heading == Heading.WORSE) or (had_head and (beats_guess or task == MLM)):
        return finding
    if not beats_guess:
        finding.heading = Heading.NOT_LEARNT
    elif finding.heading == Heading.BETTER and not (from_scratch and task == MLM):
        # A new head improves on its random start whether or not the encoder learns anything.
        finding.heading = Heading.LEARNT
    return finding
