"""Did it help? The answer in plain words, and the findings behind it.

Fine-tuning against a baseline gives the answer where there is any, and otherwise the held-out
scores do. Whatever got worse in the exported model is part of the answer in both cases.
"""

from dataclasses import dataclass, field, replace

from pretrain.planning.spec import without_folders
from pretrain.reporting import findings, smaller
from pretrain.reporting.findings import Finding, Heading, listed, subjects
from pretrain.reporting.measures import Measure, tasks_in, validated_at
from pretrain.reporting.retention import Retention
from pretrain.reporting.runs import ShownRun, one_line
from pretrain.storage.metrics import START, entries
from pretrain.tasks import MLM
from pretrain.tasks.distil import Distillation

NOT_MEASURED = "The gain on a task of yours has not been measured."
# A student's or an embedder's training task says nothing of the model's worth, for good or ill.
OF_A_PROXY = {
    Heading.BETTER: Heading.LEARNT,
    Heading.WORSE: Heading.NOT_LEARNT,
    Heading.FORGOTTEN: Heading.NOT_LEARNT,
}


@dataclass
class Verdict:
    step: int
    baseline: str  # the model that ours was compared with, in words
    is_embedder: bool  # Its held-out scores show only that it has learnt its training tasks.
    tuned: list[Finding] = field(default_factory=list)
    held_out: list[Finding] = field(default_factory=list)  # of the task that speaks for the model
    others: list[Finding] = field(default_factory=list)
    retention: Retention | None = None
    of_student: str = ""  # The whole answer, for a model that learnt from a teacher.

    @property
    def findings(self) -> dict[Heading, list[str]]:
        every = [*self.tuned, *self.held_out, *self.others]
        headings = [one for one in Heading if any(finding.heading == one for finding in every)]
        return {
            heading: [one_line(finding.text) for finding in every if finding.heading == heading]
            for heading in headings
        }

    @property
    def answer(self) -> str:
        if self.of_student:
            return self.of_student
        unsound = subjects(self.tuned, Heading.UNSOUND)
        if subjects(self.tuned, Heading.BETTER, Heading.WORSE, Heading.NOISE):
            sentences = [self._answer_of_tasks(), self._harm()]
            if unsound:
                sentences.append(f"The comparison on {unsound} is unsound.")
        elif unsound:
            sentences = [f"That cannot be told: the comparison on {unsound} is unsound."]
            sentences.append(self._harm())
        else:
            sentences = [self._answer_of_held_out_text()]
        for finding in self.tuned:
            if finding.beaten_by:
                methods = listed(list(finding.beaten_by))
                sentences.append(f"On {one_line(finding.subject)} it scores below {methods}.")
        return " ".join(filter(None, sentences))

    def _answer_of_tasks(self) -> str:
        better = subjects(self.tuned, Heading.BETTER)
        worse = subjects(self.tuned, Heading.WORSE)
        level = subjects(self.tuned, Heading.NOISE)
        clauses = []
        if better:
            clauses.append(f"beats {self.baseline} on {better}")
        if worse:
            than = "" if clauses else f"than {self.baseline} "
            clauses.append(f"is worse {than}on {worse}")
        if level:
            over = "" if clauses else f"over {self.baseline} "
            clauses.append(f"shows no gain {over}beyond the noise on {level}")
        is_whole = not (worse or level or self._harm() or subjects(self.tuned, Heading.UNSOUND))
        word = "No" if not better else "Yes" if is_whole else "In part"
        return f"{word}: on your tasks, it {', and '.join(clauses)}."

    def _harm(self) -> str:
        """A sentence on what the exported model does worse on held-out text, if anything."""
        worse = subjects(self.held_out, Heading.WORSE)
        forgotten = subjects(self.held_out, Heading.FORGOTTEN)
        sentences = [f"It got worse on the held-out text {worse}."] if worse else []
        if forgotten:
            sentences.append(f"It forgot much of what it had gained on {forgotten}.")
        return " ".join(sentences)

    def _answer_of_held_out_text(self) -> str:
        better = subjects(self.held_out, Heading.BETTER)
        kept = subjects(self.held_out, Heading.KEPT)
        gain = f"got better on the held-out text {better}"
        if kept:
            gain += f", and kept what it had gained on {kept}"
        harm = self._harm()
        if better:
            return f"In part: it {gain}. {harm}" if harm else f"It {gain}. {NOT_MEASURED}"
        if harm:
            return f"No. {harm}"
        if self.is_embedder:
            return "That is not known: an embedder is judged by its vectors, on a task of yours."
        if subjects(self.held_out, Heading.LEARNT):
            return (
                "That cannot be told from the held-out scores, since a new head improves whether "
                f"or not the encoder does. {NOT_MEASURED}"
            )
        level = subjects(self.held_out, Heading.NOISE, Heading.NOT_LEARNT)
        if level:
            return f"No: on the held-out text {level} there is no gain beyond the noise."
        if self.held_out:
            return "That cannot be told from the held-out scores."
        return f"That is not known: no held-out text was scored at step {self.step:,}."


def judge(run: ShownRun, step: int | None = None) -> Verdict:
    """The verdict on the weights of a step, by default the run's `judged_step`."""
    step = run.judged_step if step is None else step
    results = run.results_at(step)
    baseline = _baseline_in_words(run, results.get("baseline", {}).get("name", START))
    verdict = Verdict(step, baseline, run.is_embedder)
    for name, entry in entries(results).items():
        verdict.tuned.append(findings.of_fine_tuning(name, entry, verdict.baseline))
    if not step:
        return verdict
    if Distillation.name in run.spec.tasks:
        verdict.of_student = smaller.answer(smaller.comparisons_of(run, step))

    now = validated_at(run.lines, step)
    before = validated_at(run.lines, 0)
    speaking = _tasks_that_speak(run, step, now)
    if speaking:
        verdict.retention = Retention.of(run, step, speaking[0])
    told: set[str] = set()
    for (name, task), measure in now.items():
        finding = _against_start(run, name, task, measure, before.get((name, task)))
        if verdict.retention and task == verdict.retention.task:
            finding = verdict.retention.finding(name) or finding
        # A task with the user's own pairs is scored on a set of its own name.
        is_proxy = (verdict.is_embedder and name != task) or task == Distillation.name
        if is_proxy and finding.heading in OF_A_PROXY:
            finding = replace(finding, heading=OF_A_PROXY[finding.heading])
        if task in speaking:
            verdict.held_out.append(finding)
        elif task not in told or finding.heading == Heading.WORSE:  # The table has the other sets.
            verdict.others.append(finding)
        told.add(task)
    return verdict


def _baseline_in_words(run: ShownRun, name: str) -> str:
    if name != START:
        return without_folders(name)
    return "the starting model" if run.spec.model.init else "the untrained model"


def _tasks_that_speak(run: ShownRun, step: int, now: dict[tuple[str, str], Measure]) -> list[str]:
    """MLM, where the export has its head. Otherwise, the tasks of the stage that the step is in."""
    trained = tasks_in(run.stages_until(step)[-1])
    scored = list(dict.fromkeys(task for _, task in now if task in trained))
    return [MLM] if MLM in scored else scored


def _against_start(
    run: ShownRun, name: str, task: str, now: Measure, start: Measure | None
) -> Finding:
    if start and not start.is_like(now):
        start = None
    if task != MLM or (start and run.has_own_start):
        return findings.of_held_out(name, task, now, start, from_scratch=not run.spec.model.init)
    why = "the start was not scored in this way"
    if not run.has_own_start:
        why = "the starting model has another vocabulary"
    text = f"{task} {now.metric} on {name}: {now.value:.3f}; {why}"
    return Finding(Heading.NOT_COMPARED, f"'{name}'", text)
