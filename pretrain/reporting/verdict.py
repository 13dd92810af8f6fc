"""Did it help? What got better or worse since the start, and what is within the noise, in plain words.

Fine-tuning against a baseline gives the answer where there is any. Otherwise the held-out losses do.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from pretrain.planning.spec import without_folders
from pretrain.reporting.measures import Measure, measures
from pretrain.reporting.runs import ShownRun, one_line
from pretrain.storage.metrics import START, entries
from pretrain.tasks import MLM


class Kind(StrEnum):
    BETTER = "Better"
    WORSE = "Worse"
    NOISE = "Within the noise"
    NOT_LEARNT = "Not learnt"
    APART = "Not compared"


BY_SIGN = {1: Kind.BETTER, -1: Kind.WORSE, 0: Kind.NOISE}


@dataclass(frozen=True)
class Finding:
    kind: Kind
    subject: str  # a fine-tuned task, or a held-out set
    text: str


def subjects(findings: list[Finding], *kinds: Kind) -> str:
    """Those of the findings of these kinds, as a phrase."""
    names = list(
        dict.fromkeys(one_line(finding.subject) for finding in findings if finding.kind in kinds)
    )
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


@dataclass
class Verdict:
    step: int
    rival: str = ""  # what the fine-tuned model was compared with
    tuned: list[Finding] = field(default_factory=list)
    main: list[Finding] = field(
        default_factory=list
    )  # MLM on each held-out set or, in a run without it, every task
    others: list[Finding] = field(default_factory=list)

    @property
    def findings(self) -> dict[Kind, list[str]]:
        every = [*self.tuned, *self.main, *self.others]
        return {
            kind: texts
            for kind in Kind
            if (texts := [one_line(one.text) for one in every if one.kind == kind])
        }

    @property
    def answer(self) -> str:
        better, worse, level = (subjects(self.tuned, kind) for kind in BY_SIGN.values())
        if not (better or worse or level):
            return self._answer_of_held_out_text()
        parts = [f"beats {self.rival} on {better}"] if better else []
        parts += [f"is worse {'' if parts else f'than {self.rival} '}on {worse}"] if worse else []
        parts += (
            [f"shows no gain {'' if parts else f'over {self.rival} '}beyond the noise on {level}"]
            if level
            else []
        )
        word = "No" if not better else "In part" if worse or level else "Yes"
        return f"{word}: fine-tuned, it {', and '.join(parts)}."

    def _answer_of_held_out_text(self) -> str:
        better, worse = subjects(self.main, Kind.BETTER), subjects(self.main, Kind.WORSE)
        if better and worse:
            return f"In part: it got better on the held-out text {better}, but worse on {worse}."
        if worse:
            return f"No: it got worse on the held-out text {worse}."
        if better:
            return f"It got better on the held-out text {better}. The gain on a task of yours has not been measured."
        if level := subjects(self.main, Kind.NOISE, Kind.NOT_LEARNT):
            return f"No: on the held-out text {level} there is no gain beyond the noise."
        if self.main:
            return "That cannot be told from the held-out scores."
        return f"That is not known: no held-out text was scored at step {self.step:,}."


def judge(run: ShownRun, step: int | None = None) -> Verdict:
    """The verdict on the weights of a step: by default, of the final model or else of the latest validation."""
    valid = [line for line in run.lines if line["split"] == "valid"]
    if step is None:
        final = run.exported_step if run.state != "unfinished" else None
        step = final or max((line["step"] for line in valid), default=0)
    results = run.results_at(step)
    rival = results.get("baseline", {}).get("name", START)
    start = "the starting model" if run.spec.model.init else "the untrained model"
    verdict = Verdict(step, start if rival == START else without_folders(rival))
    verdict.tuned = [_tuned(name, entry, verdict.rival) for name, entry in entries(results).items()]

    before = {(line["set"], task): measure for line, task, measure in measures(valid, 0)}
    now = {(line["set"], task): measure for line, task, measure in measures(valid, step) if step}
    has_mlm, told = any(task == MLM for _, task in now), set[str]()
    for (name, task), measure in now.items():
        earlier = before.get((name, task))
        if earlier and not earlier.is_like(measure):
            earlier = None
        finding = _held_out(name, task, measure, earlier, run.has_own_start)
        if task == MLM or not has_mlm:
            verdict.main.append(finding)
        elif task not in told or finding.kind == Kind.WORSE:  # the table has the other sets
            verdict.others.append(finding)
        told.add(task)
    return verdict


def _tuned(name: str, entry: dict[str, Any], rival: str) -> Finding:
    part, entry = ("test", entry["test"]) if "test" in entry else ("dev", entry)
    metrics = list(entry["metrics"])
    metric = "F1" if "recall" in metrics else metrics[0] if len(metrics) == 1 else "score"
    opening = f"{name}, {part} {metric}"
    if entry["score"] is None or ((gain := entry.get("gain")) and gain["mean"] is None):
        return Finding(
            Kind.APART,
            name,
            f"{opening}: undefined, since fine-tuning diverged or gave one answer only",
        )
    if not gain:
        return Finding(Kind.APART, name, f"{opening}: {100 * entry['score']:.1f}, with no baseline")
    ours, theirs, mean, low, high = (
        100 * gain[key] for key in ("model", "baseline", "mean", "low", "high")
    )
    seeds = {0: "", 1: "; one seed, so without the noise of fine-tuning"}.get(
        gain["seeds"], f"; {gain['seeds']} seeds"
    )
    text = f"{opening}: {ours:.1f} against {theirs:.1f} for {rival}, {mean:+.1f}"
    kind = {"better": Kind.BETTER, "worse": Kind.WORSE}.get(gain["verdict"], Kind.NOISE)
    return Finding(kind, name, f"{text} (95% interval {low:+.1f} to {high:+.1f}{seeds})")


def _held_out(
    name: str, task: str, now: Measure, start: Measure | None, same_vocabulary: bool
) -> Finding:
    opening, name = f"{task} {now.metric} on {name}:", f"'{name}'"
    if task == MLM and not (start and same_vocabulary):
        why = (
            "the start was not scored in this way"
            if same_vocabulary
            else "the starting model has another vocabulary"
        )
        return Finding(Kind.APART, name, f"{opening} {now.value:.3f}; {why}")
    change = now.over(start) if start else now.over_baseline()
    text = f"{opening} {f'from {start.value:.3f} to ' if start else ''}{now.value:.3f}"
    text += " (noise not measured)" if change.noise is None else f" (noise ±{change.noise:.3f})"
    if now.note:
        text += f", {now.note}"
    # A new head improves on its random start whether or not the encoder learns anything.
    trivial = now.over_baseline().sign <= 0
    if trivial:
        text += f", no better than {'guessing by frequency' if task == MLM else 'a trivial guess'} ({now.baseline:.3f})"
    elif task == MLM and start and start.over_baseline().sign < 0:
        text += f"; guessing by frequency gives {now.baseline:.3f}"
    got_worse = start and change.sign < 0
    return Finding(
        Kind.NOT_LEARNT if trivial and task != MLM and not got_worse else BY_SIGN[change.sign],
        name,
        text,
    )
