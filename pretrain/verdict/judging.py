"""Decides whether a run helped.

Fine-tuning against a baseline gives the answer if there was any, and otherwise the held-out scores
do. In both cases the answer names whatever got worse in the exported model.
"""

from contextlib import suppress

from backbones.kinds.acceptance import Acceptance
from data_utils.support.errors import UserError
from data_utils.support.options import read_config
from glue_eval.scoring.outputs import MODELS
from glue_eval.scoring.results import Results
from glue_eval.scoring.tables import interval
from pretrain.planning.spec import without_folders
from pretrain.serving.finding import read_task_description
from pretrain.serving.forms import Form, FormComparison
from pretrain.storage import checkpoint
from pretrain.storage.exporting import read_choice
from pretrain.storage.metrics import START
from pretrain.tasks import MLM
from pretrain.tasks.distil import Distillation
from pretrain.tasks.search.untrained import Untrained
from pretrain.verdict import findings
from pretrain.verdict.classifier import (
    accepted_share,
    classifier_verdict,
    state_acceptance,
    state_score,
)
from pretrain.verdict.classifier_record import ClassifierRecord
from pretrain.verdict.findings import METHODS, listed
from pretrain.verdict.measurement import wilson_interval
from pretrain.verdict.measures import Measure, histories
from pretrain.verdict.retention import measure_retention
from pretrain.verdict.runs import INT8, STUDENT, TEACHER, UNFINISHED, RunView, tasks_in
from pretrain.verdict.verdict import Finding, Heading, NextStep, Retention, Verdict

NOT_MEASURED = "The gain on a task of yours has not been measured."
SELF_TRAIN = NextStep(
    text="A classifier usually gains more from unlabelled text by self-training.",
    arguments="--labels MY_TASK --train-data TEXT --save RUN-classifier",
)
SEARCH = NextStep(text="Search the documents.", arguments='search RUN "a question"')
# The training task of a student or an embedder is only a proxy for the model's quality.
PROXY_HEADINGS = {
    Heading.BETTER: Heading.LEARNT,
    Heading.WORSE: Heading.NOT_LEARNT,
    Heading.FORGOTTEN: Heading.NOT_LEARNT,
}


def judge(run: RunView, step: int | None = None) -> Verdict:
    """Return the verdict on the weights of `step`, by default the run's `judged_step`."""
    step = run.judged_step if step is None else step
    if run.spec.is_classifier and (record := ClassifierRecord.read(run.folder.path, step)):
        return classifier_verdict(record, step)
    results = run.results_at.get(step, Results())
    if Untrained.name in run.spec.tasks:
        return _untrained_verdict(run, step, results)
    baseline = without_folders(results.baseline.get("name", START))
    if baseline == START:
        baseline = "the starting model" if run.spec.model.init else "the untrained model"
    tasks = [findings.of_task(name, entry, baseline) for name, entry in results.entries.items()]
    held_out, others, retention = _held_out_findings(run, step) if step else ([], [], None)
    students = run.student_comparisons(step)

    if students:
        sentences = [sentence for task in students for sentence in _student_answer(task)]
    else:
        sentences = _task_answer(tasks, held_out, baseline) or [_text_answer(held_out, run, step)]
        for name, dev in results.entries.items():
            if methods := listed(METHODS.get(key, key) for key in dev.judged[1].beaten_by):
                sentences.append(f"On {name} it scores below {methods}.")
    if _subjects(tasks, Heading.WORSE, Heading.NOISE) and not _subjects(tasks, Heading.BETTER):
        # The answer is no, so a lower held-out loss shows only that the text was learnt.
        for finding in (*held_out, *others):
            finding.heading = (
                Heading.LEARNT if finding.heading == Heading.BETTER else finding.heading
            )
    verdict = Verdict(
        step=step,
        use="" if students else _use(run, step, results),
        answer=" ".join(filter(None, sentences)),
        findings=[*tasks, *held_out, *others],
        students=students,
        retention=retention,
    )
    if step == run.kept_step:
        verdict.notes = [f"The run ended early. This is its best validation, at step {step:,}."]
    if step == run.exported_step and run.state != UNFINISHED:
        has_harm = _subjects([*tasks, *held_out], Heading.WORSE, Heading.FORGOTTEN)
        verdict.next_steps = [*(_remedies(run, step) if has_harm else []), *_scoring_advice(run)]
        if verdict.use and not verdict.next_steps and not _subjects(tasks, Heading.BETTER):
            verdict.next_steps = [SELF_TRAIN]
    return verdict


def _untrained_verdict(run: RunView, step: int, results: Results) -> Verdict:
    """Describe a run that keeps its starting embedder, and so has only scores to report."""
    scores = [findings.scores_of(name, dev) for name, dev in results.entries.items()]
    return Verdict(
        step=step,
        use=" ".join(f"{text}." for text in scores),
        answer="Nothing was trained: search fuses the starting embedder with BM25.",
        next_steps=[SEARCH, *_scoring_advice(run)],
    )


def _use(run: RunView, step: int, results: Results) -> str:
    """Say how good the classifiers are that were fine-tuned on the user's tasks."""
    sentences = []
    for name, dev in results.extra_tasks.items():
        role, entry = dev.judged
        accuracy = entry.metrics.get("accuracy")
        if entry.kind != "classification" or accuracy is None:
            continue
        ends, rows = wilson_interval(accuracy, entry.rows), f"{entry.rows:,} {role} rows"
        sentences.append(
            f"Fine-tuned for {name}, {state_score('accuracy', accuracy, *ends, rows)}."
        )
        kept = run.folder.glue / MODELS / name
        if step == run.exported_step and f"{MODELS}/{name}" in results.files and kept.is_dir():
            stored = (read_task_description(kept) or {}).get("fitted", {}).get("acceptance")
            if stored and accepted_share(curve := Acceptance(**stored)):
                sentences.append(state_acceptance(curve))
    return " ".join(sentences)


def _held_out_findings(
    run: RunView, step: int
) -> tuple[list[Finding], list[Finding], Retention | None]:
    """Return the findings on the primary tasks, those on the other tasks, and the retention.

    The primary task is MLM if the step's stage trains it, and otherwise all of that stage's tasks.
    """
    now = {key: history for key, history in histories(run.lines, step).items() if step in history}
    trained = tasks_in(run.stages_until(step)[-1])
    primary = list(dict.fromkeys(task for _, task in now if task in trained))
    primary = [MLM] if MLM in primary else primary
    by_set = {name: history for (name, task), history in now.items() if task in primary[:1]}
    retention, since_previous = (
        measure_retention(run, step, by_set, primary[0]) if primary else (None, {})
    )
    of_primary, others = [], []
    reported: set[str] = set()
    for (name, task), history in now.items():
        finding = _against_start(run, name, task, history[step], history.get(0))
        if task in primary[:1]:
            finding = since_previous.get(name, finding)
        # A task on the user's own pairs is not a proxy. Its held-out set has the task's name.
        if (run.is_embedder and name != task) or task == Distillation.name:
            finding.heading = PROXY_HEADINGS.get(finding.heading, finding.heading)
        if task in primary:
            of_primary.append(finding)
        elif task not in reported or finding.heading == Heading.WORSE:  # A table has the rest.
            others.append(finding)
        reported.add(task)
    return of_primary, others, retention


def _against_start(
    run: RunView, name: str, task: str, now: Measure, start: Measure | None
) -> Finding:
    if task != MLM or (start and run.has_own_start):
        return findings.of_held_out(name, task, now, start, from_scratch=not run.spec.model.init)
    why = "the start was not scored in this way"
    if not run.has_own_start:
        why = "the starting model has another vocabulary"
    text = f"{task} {now.metric} on {name}: {now.value:.3f}; {why}"
    return Finding(heading=Heading.NOT_COMPARED, subject=name, text=text)


def _subjects(found: list[Finding], *headings: Heading, quote: str = "") -> str:
    """List the subjects of the findings that have one of these headings."""
    return listed(f"{quote}{item.subject}{quote}" for item in found if item.heading in headings)


def _sets(held_out: list[Finding], *headings: Heading) -> str:
    return _subjects(held_out, *headings, quote="'")


def _task_answer(tasks: list[Finding], held_out: list[Finding], baseline: str) -> list[str]:
    """Return the answer that fine-tuning gives. It is empty if no task has a baseline."""
    better, worse, level, unsound = (
        _subjects(tasks, heading)
        for heading in (Heading.BETTER, Heading.WORSE, Heading.NOISE, Heading.UNSOUND)
    )
    harm = _harm(held_out)
    clauses = [f"beats {baseline} on {better}"] if better else []
    if worse:
        clauses.append(f"is worse {'' if clauses else f'than {baseline} '}on {worse}")
    if level:
        over = "" if clauses else f"over {baseline} "
        clauses.append(f"shows no gain {over}beyond the noise on {level}")
    if not clauses:
        unknown = f"That cannot be told: the comparison on {unsound} is unsound."
        return [unknown, harm] if unsound else []
    word = "No" if not better else "In part" if worse or level or harm or unsound else "Yes"
    caveat = f"The comparison on {unsound} is unsound." if unsound else ""
    return [f"{word}: it {', and '.join(clauses)}.", harm, caveat]


def _harm(held_out: list[Finding]) -> str:
    """Say which held-out text the model got worse on, if any."""
    worse, forgotten = _sets(held_out, Heading.WORSE), _sets(held_out, Heading.FORGOTTEN)
    sentences = [f"It got worse on the held-out text {worse}."] if worse else []
    if forgotten:
        sentences.append(f"It forgot much of what it had gained on {forgotten}.")
    return " ".join(sentences)


def _text_answer(held_out: list[Finding], run: RunView, step: int) -> str:
    """Return the answer that the held-out text gives."""
    harm = _harm(held_out)
    if better := _sets(held_out, Heading.BETTER):
        gain = f"got better on the held-out text {better}"
        if kept := _sets(held_out, Heading.KEPT):
            gain += f", and kept what it had gained on {kept}"
        return f"In part: it {gain}. {harm}" if harm else f"It {gain}. {NOT_MEASURED}"
    if harm:
        return f"No. {harm}"
    if run.is_embedder:
        return "That is not known: an embedder is judged by its vectors, on a task of yours."
    if _sets(held_out, Heading.LEARNT):
        return (
            "That cannot be told from the held-out scores, since a new head improves whether "
            f"or not the encoder does. {NOT_MEASURED}"
        )
    if short := _sets(held_out, Heading.UNSOUND):
        return f"That cannot be told: the held-out text {short} gives too little evidence."
    if level := _sets(held_out, Heading.NOISE, Heading.NOT_LEARNT):
        return f"No: on the held-out text {level} there is no gain beyond the noise."
    if held_out:
        return "That cannot be told from the held-out scores."
    return f"That is not known: no held-out text was scored at step {step:,}."


def _student_answer(comparison: FormComparison) -> list[str]:
    """Say how much of its teacher's score a student keeps, and what it saves."""
    forms = {form.name: form for form in comparison.forms}
    where = f"On {comparison.task or 'held-out text'}"
    if comparison.unsound:
        sentences = [f"{where} that cannot be told: {comparison.unsound}."]
    else:
        sentences = [
            f"{opening} {_against_teacher(forms[name], forms[TEACHER], bool(comparison.task))}."
            for opening, name in ((f"{where} the student", STUDENT), ("In int8 it", INT8))
            if name in forms
        ]
        # The methods that use the teacher's vectors are not simple ones.
        if methods := listed(
            METHODS.get(method, method)
            for method, score in comparison.references.items()
            if score > forms[STUDENT].score and method not in ("fused", "dense")
        ):
            sentences.append(f"The student scores below {methods}.")
    if not comparison.task:
        sentences.append("The student's score on a task of yours has not been measured.")
    return sentences


def _against_teacher(form: Form, teacher: Form, has_task: bool) -> str:
    quality = f"agrees with its teacher to {form.score:.1%}"
    if has_task:
        points = f"{100 * (form.score - teacher.score):+.1f} points"
        quality = (
            f"keeps {form.score / teacher.score:.1%} of its teacher's score "
            f"({points}, 95% interval {interval(form.change)})"
        )
    speed = f"{form.rows_per_s / teacher.rows_per_s:.1f} times the speed"
    if form.device != teacher.device:
        speed += f" ({form.device} against {teacher.device})"
    return f"{quality}, at {speed} and {form.megabytes / teacher.megabytes:.0%} of the size"


def _remedies(run: RunView, step: int) -> list[NextStep]:
    """Suggest other exports of a run that made something worse."""
    steps = []
    best = checkpoint.best_of(run.checkpoints)
    if best and best.progress.step != step:
        text = "Take the checkpoint with the lowest held-out loss."
        steps.append(NextStep(text=text, arguments="export RUN --to RUN-best --best"))
    choice = read_choice(run.folder.model)
    is_half_blend = choice and choice.blend is not None and choice.blend <= 0.5
    if run.spec.model.init and not is_half_blend:
        text = "Recover some of what it lost by averaging it with the starting weights."
        steps.append(NextStep(text=text, arguments="export RUN --to RUN-blend --blend 0.5"))
    return steps


def _scoring_advice(run: RunView) -> list[NextStep]:
    """Suggest `--score-on` to a run that has no task of the user's."""
    with suppress(OSError, UserError):  # The command would not work without the config either.
        config = read_config(run.folder.config)
        glue = config.get("glue")
        if not config.get("score_on") and (not glue or glue.get("demo_task")):
            task = "queries with their relevant documents" if run.is_embedder else "labelled rows"
            text = f"Measure the gain on a task of yours: a file or a folder of {task}."
            arguments = f"--config RUN/{run.folder.config.name} --score-on MY_TASK"
            return [NextStep(text=text, arguments=arguments + (" --glue null" if glue else ""))]
    return []
