"""The verdict on a `--labels` run."""

from glue_eval.scoring.tables import interval, percent
from pretrain.verdict.classifier_record import ClassifierRecord
from pretrain.verdict.findings import METHODS, from_gain
from pretrain.verdict.measurement import LABELS_ALONE, Measurement
from pretrain.verdict.verdict import NextStep, Verdict

NAMES = METHODS | {
    "frozen": "a linear model on frozen vectors",
    LABELS_ALONE: "fine-tuning on the labels alone",
}
PREDICT = NextStep(text="Label new rows.", arguments="predict RUN NEW.csv --to labelled.csv")


def task_verdict(
    found: Measurement, step: int, measured_on: str, rows: str, notes: list[str]
) -> Verdict:
    """Return a verdict that states this score. `rows` says which rows were scored."""
    answer = (
        f"Its {found.metric} is about {found.score:.1%} (95% interval {found.low:.1%} to "
        f"{found.high:.1%}), on {found.rows:,} {rows}."
    )
    if found.winner:
        answer += f" It scores below {NAMES[found.winner]}."
    findings = []
    for name, gain in found.gains.items():
        text = f"{percent(found.score)} against {percent(found.references[name])} for {NAMES[name]}"
        noise = gain.reason or f"95% interval of the gain: {interval(gain)}"
        findings.append(from_gain(name, f"{text} ({noise})", gain))
    return Verdict(
        step=step,
        answer=answer,
        notes=notes,
        findings=findings,
        next_steps=[PREDICT],
        measured_on=measured_on,
        **found.model_dump(include={"metric", "score", "low", "high", "rows", "references"}),
    )


def classifier_verdict(record: ClassifierRecord, step: int) -> Verdict:
    """Return the verdict on the run's weights at `step`."""
    if step != record.step or not record.held_out:
        return Verdict(step=step, answer="Only the finished run's model has a verdict.")
    notes = [f"It trained on all {record.labels:,} labels."]
    if record.unlabelled:
        notes[0] += f" {record.unlabelled:,} unlabelled texts were available to self-training."
        if record.held_out.winner:
            notes[0] += f" The last round learnt from {NAMES[record.held_out.winner]}."
    if record.test:
        return task_verdict(record.test, step, "model", "test rows", [*notes, *record.notes])
    notes.append(
        f"The score is that of the stage '{record.measured_stage}', which had not yet seen "
        f"{record.held_out_labels:,} of the labels. The final model trained on those too, so it "
        "has no score of its own."
    )
    stage = str(record.measured_stage)
    return task_verdict(record.held_out, step, stage, "held-out rows", [*notes, *record.notes])
