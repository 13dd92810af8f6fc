"""The verdict on a task model: how often it is right, what it can be trusted with, what to do."""

from collections.abc import Mapping
from typing import Any

from backbones.kinds.acceptance import Acceptance
from data_utils.readers.messages import list_names
from glue_eval.scoring.tables import interval, percent
from pretrain.verdict.classifier_record import ClassifierRecord, Promotion
from pretrain.verdict.findings import METHODS, from_gain, listed
from pretrain.verdict.measurement import LABELS_ALONE, WEAK_CLASSES, Measurement
from pretrain.verdict.verdict import AcceptedShare, NextStep, Verdict

NAMES = METHODS | {
    "frozen": "a linear model on frozen vectors",
    LABELS_ALONE: "fine-tuning on the labels alone",
}
ACCURACY = 0.95  # The verdict states the share of the rows that can be accepted at this accuracy.
USEFUL_SHARE = 0.5  # Below it, more labels are the better next step.
MIN_HELD_OUT = 100  # Fewer held-out rows seldom show that accuracy, however good the model.
ROWS_PER_CLASS = 10  # With fewer scored rows, the model's confidence finds weak classes better.
CURVE_STEP = 3  # The verdict keeps one in so many points of the acceptance curve.

PREDICT = NextStep(text="Label new rows.", arguments="predict RUN NEW.csv --to labelled.csv")
ACCEPT = NextStep(
    text="Label new rows, and mark those that need no review.",
    arguments=f"{PREDICT.arguments} --min-accuracy {ACCURACY}",
)
REVIEW = NextStep(
    text="Check and label the rows that help most, then give the sheet to: extend --labels.",
    arguments="review RUN --to review.xlsx",
)
LABEL_MORE = NextStep(
    text="Label more rows, chosen at random, in a file such as MORE.csv, and add them.",
    arguments="extend RUN --labels MORE.csv",
)
CORRECT = NextStep(
    text="Check the new labels, and add them again.", arguments="extend RUN --labels CORRECTED.csv"
)


def state_score(metric: str, score: float, low: float, high: float, rows: str) -> str:
    """Return a clause that states a score with its 95% interval. `rows` says what was scored."""
    if metric == "accuracy":
        return f"it is right about {score:.0%} of the time ({low:.0%} to {high:.0%}), on {rows}"
    return f"its {metric} is about {score:.1%} ({low:.1%} to {high:.1%}), on {rows}"


def accepted_share(curve: Acceptance) -> float:
    """Return the share of the rows that can be accepted at `ACCURACY`."""
    point = curve.point(ACCURACY)
    return 0.0 if point is None else curve.shares[point]


def state_acceptance(curve: Acceptance) -> str:
    if share := accepted_share(curve):
        return (
            f"About {share:.0%} of new rows can be accepted without review, and at least "
            f"{ACCURACY:.0%} of those will be right."
        )
    return f"No rows can be accepted without review yet, as {curve.shortfall(ACCURACY)}"


def task_verdict(
    found: Measurement,
    step: int,
    measured_on: str,
    rows: str,
    notes: list[str],
    fitted: Mapping[str, Any] = {},
) -> Verdict:
    """Return a verdict that states a score.

    Args:
        found: The score.
        step: The step of the model's weights.
        measured_on: "model", or the stage whose model was scored.
        rows: Which rows were scored, as in "test rows".
        notes: Details of the training and of the data.
        fitted: The model's calibration, as in its task.json.
    """
    score = state_score(found.metric, found.score, found.low, found.high, f"{found.rows:,} {rows}")
    verdict = Verdict(
        step=step,
        answer=f"I{score[1:]}.",
        details=["The range after the score, at the top, is its 95% confidence interval.", *notes],
        next_steps=[PREDICT],
        measured_on=measured_on,
        **found.model_dump(include={"metric", "score", "low", "high", "rows", "references"}),
    )
    if found.winner:
        verdict.answer += f" It scores below {NAMES[found.winner]}."
    for name, gain in found.gains.items():
        text = f"{percent(found.score)} against {percent(found.references[name])} for {NAMES[name]}"
        noise = gain.reason or f"95% interval of the gain: {interval(gain)}"
        verdict.findings.append(from_gain(name, f"{text} ({noise})", gain))
    if "acceptance" in fitted:
        curve = Acceptance(**fitted["acceptance"])
        verdict.notes.append(state_acceptance(curve))
        verdict.accepted_share = accepted_share(curve)
        verdict.next_steps = [ACCEPT if verdict.accepted_share else PREDICT]
        points = zip(curve.shares, curve.accuracies, curve.lows, strict=True)
        verdict.accuracy_by_share = [AcceptedShare(*point) for point in points][::-CURVE_STEP][::-1]
    verdict.weak_classes, weak = _weak_classes(found, fitted.get("class_confidence", {}))
    others = listed(f"{NAMES[name]} gets {value:.0%}" for name, value in found.references.items())
    verdict.notes += filter(None, [weak, others and f"On the same rows, {others}."])
    return verdict


def _weak_classes(found: Measurement, confidence: Mapping[str, float]) -> tuple[list[str], str]:
    """Return the weakest classes, and a sentence about them."""
    if found.rows < ROWS_PER_CLASS * len(confidence) and len(confidence) > WEAK_CLASSES:
        names = sorted(confidence, key=confidence.__getitem__)[:WEAK_CLASSES]
        return names, f"The classes that it is least sure of are {listed(names)}."
    parts = [
        f"{weak.name} ({weak.wrong} of {weak.rows} wrong, most often taken for {weak.taken_for})"
        for weak in found.weak_classes
    ]
    names = [weak.name for weak in found.weak_classes]
    return names, f"It is weakest on {listed(parts)}." if parts else ""


def classifier_verdict(record: ClassifierRecord, step: int) -> Verdict:
    """Return the verdict on the run's weights at `step`."""
    if step != record.step or not record.held_out:
        return Verdict(step=step, answer="Only the finished run's model has a verdict.")
    notes = [f"It trained on all {record.labels:,} labels."]
    if record.unlabelled:
        notes[0] += f" {record.unlabelled:,} unlabelled texts were available to self-training."
        if record.held_out.winner:
            notes[0] += f" The last round learnt from {NAMES[record.held_out.winner]}."
    found, stage, rows = record.test, "model", "test rows"
    if not found:
        found = record.held_out.for_successor(record.labels, record.held_out_labels)
        stage, rows = record.measured_stage, "held-out rows"
        notes.append(
            f"The score is that of the stage '{stage}', which had not yet seen "
            f"{record.held_out_labels:,} of the labels. The final model trained on those too, so "
            "it has no score of its own. The interval's upper end allows for its gain."
        )
    verdict = task_verdict(found, step, stage, rows, [*notes, *record.notes], record.fitted)
    if verdict.accepted_share is not None and verdict.accepted_share < USEFUL_SHARE:
        # The rows that `review` chooses improve the model, but only random ones can measure it.
        is_unmeasured = record.held_out_labels < MIN_HELD_OUT
        verdict.next_steps = [LABEL_MORE if is_unmeasured else REVIEW]
    if record.promotion:
        _add_promotion(verdict, record.name, record.promotion)
    return verdict


def _add_promotion(verdict: Verdict, name: str, change: Promotion) -> None:
    """Open the verdict with whether the version `name` has replaced the run's model."""
    verdict.promoted, verdict.previous = change.promoted, change.previous
    earlier = f"'{change.previous_name}'"
    comparison = (
        f"On the same rows, {earlier} is right {change.previous:.0%} of the time. Rows that "
        f"were right and are now wrong: {change.broken:,}. Rows that were wrong and are now right: "
        f"{change.fixed:,}."
    )
    added = f"It adds {change.new_labels:,} labels and corrects {change.corrected_labels:,}."
    if change.new_classes:
        added += f" Its new classes are {list_names(change.new_classes)}."
    if change.promoted:
        verdict.answer = f"The new version, '{name}', is now the run's model. {verdict.answer}"
        verdict.notes[:0] = [comparison, added]
        return
    cause = "many of its new labels look wrong" if change.labels_look_wrong else "it is worse"
    verdict.answer = (
        f"The new version, '{name}', was not promoted, because {cause}. {verdict.answer}"
    )
    kept = (
        f"{earlier} is still the run's model, and the next extend starts from it, without these "
        f"labels or this text. To try '{name}' anyway, give it to predict or export as --stage."
    )
    verdict.notes = [comparison, kept]
    verdict.next_steps = [CORRECT]
