"""The result of comparing forms of a model. It can be read and shown without importing torch."""

from data_utils.support import markdown
from glue_eval.scoring.gain import Gain
from glue_eval.scoring.results import JsonRecord
from glue_eval.scoring.tables import percent


class Form(JsonRecord):
    """The score, with its 95% interval, the speed and the size of one form of a model."""

    name: str
    score: float
    low: float
    high: float
    change: Gain  # Over the first form.
    rows_per_s: float
    device: str
    megabytes: float


class FormComparison(JsonRecord):
    task: str | None  # None if the score is the agreement with the first form.
    measure: str  # What the score is, in words.
    part: str  # "dev" or "test"
    unsound: str | None  # Why the forms cannot be compared with the first, if they cannot.
    references: dict[str, float]
    characters_per_row: int
    forms: list[Form]
    int8: str | None = None  # Where a run keeps its student's int8 export.

    def to_markdown(self) -> str:
        rows = [
            {
                "form": form.name if form.device == "cpu" else f"{form.name}, on {form.device}",
                "score": percent(form.score),
                "95% interval": f"{percent(form.low)} to {percent(form.high)}",
                "rows/s": f"{form.rows_per_s:,.0f}",
                "MB": f"{form.megabytes:,.1f}",
            }
            for form in self.forms
        ]
        note = (
            f"The score is {self.measure}, x 100. The timed rows have "
            f"{self.characters_per_row:,} characters on average."
        )
        if self.unsound:
            note += f" The comparison is unsound: {self.unsound}."
        return markdown.join(markdown.table_of(rows), markdown.escape(note))
