"""The body of an export's model card: the verdict on its weights, and how they were trained."""

from pathlib import Path

from data_utils.support import markdown
from data_utils.support.options import format_count
from glue_eval.scoring.cards import write_card
from pretrain.planning.spec import PlanSummary, summarise, without_folders
from pretrain.serving.finding import read_task_description
from pretrain.storage.checkpoint import Checkpoint
from pretrain.storage.exporting import read_choice, read_origin
from pretrain.tasks import MLM
from pretrain.tasks.search.untrained import Untrained
from pretrain.verdict.judging import judge
from pretrain.verdict.runs import RunView
from pretrain.verdict.verdict import Verdict


def write_export_card(export: Path, saved: Checkpoint) -> None:
    """Write the model card of `export`, a finished export of the checkpoint `saved`."""
    body = markdown.join(
        _verdict(export, saved).to_markdown(),
        "## Training",
        markdown.escape(_origin(export, saved)),
        plan_table(summarise(saved.spec.stages), saved.progress.tokens),
    )
    write_card(export, read_task_description(export), body)


def _verdict(export: Path, saved: Checkpoint) -> Verdict:
    """Judge the exported weights, by only those of the run's scores that were measured on them."""
    origin, step = read_origin(export) or {}, saved.progress.step
    run = RunView.around(saved)
    blend, task = origin.get("blend"), origin.get("task")
    reasons = [] if run else ["Their run's log was not found."]
    if blend not in (None, 1) and not read_choice(export):
        reasons.append(f"They are a blend: {blend:g} x the run's, and the rest from its start's.")
    if task not in (None, MLM):
        reasons.append(f"They hold the vector of the task {task}.")
    if reasons or not run:
        advice = "To measure them, run python -m pretrain evaluate or python -m glue_eval."
        answer = "No scores are known for these weights."
        return Verdict(step=step, answer=answer, notes=[" ".join([*reasons, advice])])
    run.lines = [
        line for line in run.lines if line["step"] != step or line.get("blend") in (None, blend)
    ]
    scored = read_choice(
        run.folder.model if step == run.exported_step else run.folder.results_folder(step)
    )
    if read_choice(export) or not scored or scored.blend in (None, 1):
        return judge(run, step)
    run.results_at.pop(step, None)
    verdict = judge(run, step)
    verdict.notes.append("No scores on a task are known: the run scored a blend of these weights.")
    return verdict


def _origin(export: Path, saved: Checkpoint) -> str:
    spec, progress = saved.spec, saved.progress
    start = without_folders(spec.model.init) if spec.model.init else "scratch"
    if spec.start.commit:
        start += f" (commit {spec.start.commit})"
    if Untrained.name in spec.tasks:
        return f"These are the weights of {start}, unchanged."
    sentences = [
        f"Trained from {start} with continual-pretrain, for {progress.step:,} of {spec.steps:,} "
        f"planned steps ({progress.tokens:,} tokens)."
    ]
    sentences += [
        f"The task {task} joined every step." for task in summarise(spec.stages)["always"]
    ]
    if spec.parent and progress.step > spec.parent.step:
        name = Path(spec.parent.name).name
        sentences.append(f"It branched off the run {name} at step {spec.parent.step:,}.")
    choice = read_choice(export)
    share = choice.blend if choice and choice.blend is not None else progress.blend
    if share == 0:
        sentences.append("Dev scores found nothing better than the start, so it has those weights.")
    elif share not in (None, 1):
        sentences.append(
            f"So that it forgets less, it is {share:g} x the trained weights, and the rest from "
            "the earlier ones."
        )
    if choice and choice.dev:
        sentences.append("These weights were chosen on the dev sets of its tasks.")
    return " ".join(sentences)


def plan_table(plan: PlanSummary, tokens: int) -> str:
    """Return a Markdown table of the stages of a run that has trained on `tokens` so far."""
    rows = []
    for stage in plan["stages"]:
        tasks = ", ".join(f"{entry} {format_count(n)}" for entry, n in stage["tasks"].items())
        shape = f"{stage['batch_size']} x {stage['seq_length']}"
        trained = min(tokens, stage["tokens"])
        rows.append([stage["name"], tasks, ", ".join(stage["data"]), shape, f"{trained:,}"])
        tokens -= trained
    header = ["Stage", "Planned tasks and tokens", "Data", "Rows", "Tokens trained"]
    return markdown.table(header, rows, left=3)
