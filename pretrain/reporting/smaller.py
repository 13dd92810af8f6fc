"""The verdict on a student: what it keeps of its teacher's score, and what it saves."""

from typing import TYPE_CHECKING, Any

from data_utils.support import ownership
from data_utils.support.files import read_versioned
from pretrain.reporting.findings import REFERENCES, listed
from pretrain.reporting.runs import ShownRun, as_typed, one_line
from pretrain.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMAT_VERSION = 1
FILE = "smaller.json"
FOLDER = "smaller"  # It holds the forms of the model that were made only to be compared.
TEACHER, CUT, STUDENT, INT8 = "teacher", "teacher, cut", "student", "student in int8"

Comparison = dict[str, Any]  # As the harness's `compare` gives it, with its `table` as text.


def store(folder: RunFolder, record: dict[str, Any]) -> None:
    ownership.write_json(folder.path / FILE, {"format_version": FORMAT_VERSION} | record)


def read_stored(folder: RunFolder) -> dict[str, Any]:
    file = folder.path / FILE
    return read_versioned(file, FORMAT_VERSION) if file.is_file() else {}


def comparisons_of(run: ShownRun, step: int | None = None) -> list[Comparison]:
    """Those of the weights of a step, by default the final ones: one for each task."""
    stored = read_stored(run.folder)
    is_current = stored and stored["step"] == (run.exported_step if step is None else step)
    return stored["comparisons"] if is_current else []


def answer(comparisons: list[Comparison]) -> str:
    sentences = []
    for comparison in comparisons:
        forms = {form["name"]: form for form in comparison["forms"]}
        where = f"On {one_line(comparison['task'])}" if comparison["task"] else "On held-out text"
        if comparison["unsound"]:
            reason = comparison["unsound"].replace("the first row's model", "the teacher")
            sentences.append(f"{where} that cannot be told: {reason}.")
            continue
        for opening, name in ((f"{where} the student", STUDENT), ("In int8 it", INT8)):
            if name in forms:
                quality = _quality(forms[name], forms[TEACHER], bool(comparison["task"]))
                sentences.append(f"{opening} {quality}, {_savings(forms[name], forms[TEACHER])}.")
        # A fusion with BM25 is the teacher's own, and so no simple method.
        better = [
            REFERENCES.get(method, method)
            for method, score in comparison["references"].items()
            if score > forms[STUDENT]["score"] and method != "fused"
        ]
        if better:
            sentences.append(f"The student scores below {listed(better)}.")
    if not any(comparison["task"] for comparison in comparisons):
        sentences.append("The student's score on a task of yours has not been measured.")
    return " ".join(sentences)


def last_lines(run: ShownRun) -> list[str]:
    """A block of text for each task."""
    blocks = []
    for comparison in comparisons_of(run):
        lines = [comparison["table"]]
        if comparison["int8"]:
            lines.append(f"The int8 export is in {as_typed(run.folder.path / comparison['int8'])}.")
        blocks.append("\n".join(lines))
    return blocks


def chart(comparison: Comparison) -> str:
    """Each form's score against its speed. A dot's area shows its megabytes."""
    from pretrain.reporting import charts

    forms = comparison["forms"]
    largest = max(form["megabytes"] for form in forms)

    def draw(axes: "Axes") -> None:
        for number, form in enumerate(forms):
            speed, colour = form["rows_per_s"], charts.colour(number)
            label = f"{form['name']}: {form['megabytes']:,.1f} MB"
            area = 120 * form["megabytes"] / largest
            axes.scatter(speed, 100 * form["score"], area, colour, alpha=0.7, label=label)
            axes.vlines(speed, 100 * form["low"], 100 * form["high"], colour)
        axes.set(xlabel="rows a second", ylabel="score, with its 95% interval")
        axes.set_xlim(0, 1.1 * max(form["rows_per_s"] for form in forms))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)

    return charts.picture(draw, height=3)


def _quality(form: dict[str, Any], teacher: dict[str, Any], is_of_task: bool) -> str:
    if not is_of_task:
        return f"agrees with its teacher to {form['score']:.1%}"
    change = {key: f"{100 * value:+.1f}" for key, value in form["change"].items()}
    figures = f"{change['mean']} points, 95% interval {change['low']} to {change['high']}"
    if teacher["score"] <= 0:
        return f"differs from its teacher by {figures}"
    return f"keeps {form['score'] / teacher['score']:.1%} of its teacher's score ({figures})"


def _savings(form: dict[str, Any], teacher: dict[str, Any]) -> str:
    speed = f"{form['rows_per_s'] / teacher['rows_per_s']:.1f} times the speed"
    if form["device"] != teacher["device"]:
        speed += f" ({form['device']} against {teacher['device']})"
    return f"at {speed} and {form['megabytes'] / teacher['megabytes']:.0%} of the size"
