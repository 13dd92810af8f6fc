"""What a `--labels` run has chosen and measured."""

from pathlib import Path
from typing import Any

from data_utils.support import ownership
from data_utils.support.files import read_versioned
from glue_eval.scoring.results import JsonRecord
from pretrain.verdict.measurement import Measurement

RECORD = "classifier.json"
FORMAT_VERSION = 1


class ClassifierRecord(JsonRecord):
    """The content of classifier.json. A resumed run keeps these choices."""

    format_version: int = FORMAT_VERSION
    inputs: str  # A digest of the texts and the labels.
    automatic: dict[str, Any]  # The settings that were left to the run.
    labels: int
    held_out_labels: int
    unlabelled: int
    on_topic: list[int] | None = None  # If many unlabelled texts fit no class: the others' numbers.
    uses_names: bool
    cross_validation: dict[str, float]  # Each teacher's accuracy, on the starting model's vectors.
    teacher: str
    # The next three are set once the stages that hold labels out have ended.
    measured_stage: str | None = None
    held_out: Measurement | None = None
    temperature: float | None = None
    # The next three are set once the model is exported.
    step: int | None = None
    test: Measurement | None = None
    test_digest: str | None = None
    notes: list[str] = []

    @classmethod
    def read(cls, run: Path) -> "ClassifierRecord | None":
        file = run / RECORD
        return cls.model_validate(read_versioned(file, FORMAT_VERSION)) if file.is_file() else None

    def write(self, run: Path) -> None:
        ownership.write_json(run / RECORD, self.model_dump(mode="json"))
