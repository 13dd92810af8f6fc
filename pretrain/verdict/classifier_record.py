"""What a `--labels` run has chosen and measured, for its first version and for each `extend`."""

from pathlib import Path
from typing import Any, Self

from data_utils.support import ownership
from data_utils.support.files import read_versioned
from glue_eval.scoring.results import JsonRecord
from pretrain.verdict.measurement import Measurement

RECORD = "classifier.json"
FORMAT_VERSION = 1


class StagePlan(JsonRecord):
    name: str
    tokens: int
    lr: float
    holds_out: bool  # Whether the held-out labels are kept from it.
    unlabelled_share: float  # The share of the pseudo-labels that it trains on.


class Promotion(JsonRecord):
    """A version's comparison with the model that was in `RUN/model`, on the rows of its score."""

    promoted: bool
    previous: float
    previous_name: str
    broken: int  # The rows that were right and are now wrong.
    fixed: int
    labels_look_wrong: bool
    new_labels: int
    corrected_labels: int
    new_classes: list[str]


class ClassifierRecord(JsonRecord):
    """One version of a classifier. A resumed run keeps these choices."""

    name: str  # This is also the name of its last stage.
    inputs: str  # A digest of the rows that its command was given.
    labels_file: str
    text_key: str
    label_key: str
    classes: list[str]
    labels: int
    held_out_labels: int
    unlabelled: int
    notes: list[str]
    automatic: dict[str, Any]  # The settings that were left to the run.
    frozen_layers: int  # In self-training. Their outputs are computed only once.
    uses_names: bool  # Whether the class names are further examples.
    uses_tfidf: bool  # Whether TF-IDF is one of its teachers.
    teacher: str | None  # An embedder whose vectors the teachers read too.
    stages: list[StagePlan]
    off_topic: list[int] = []  # The numbers of the texts that seem to belong to no class.
    held_out: Measurement | None = None  # Set once the stages that hold labels out have ended.
    # The rest is set once the last stage has ended.
    step: int | None = None
    fitted: dict[str, Any] = {}  # As in task.json.
    test: Measurement | None = None
    promotion: Promotion | None = None

    @property
    def measured_stage(self) -> str:
        """The last stage that did not train on the held-out labels."""
        return [stage.name for stage in self.stages if stage.holds_out][-1]

    @classmethod
    def read_all(cls, run: Path) -> list[Self]:
        file = run / RECORD
        versions = read_versioned(file, FORMAT_VERSION)["versions"] if file.is_file() else []
        return [cls.model_validate(version) for version in versions]

    @classmethod
    def read(cls, run: Path, step: int | None = None) -> Self | None:
        """Return the version that `step` belongs to. By default that is the latest."""
        versions = cls.read_all(run)
        own = [version for version in versions if step is not None and step <= (version.step or -1)]
        return next(iter(own or versions[-1:]), None)

    @classmethod
    def current(cls, run: Path) -> Self | None:
        """Return the version that belongs in `RUN/model`: the last one that was promoted."""
        for version in reversed(cls.read_all(run)):
            if version.step and (not version.promotion or version.promotion.promoted):
                return version
        return None

    def write(self, run: Path) -> None:
        """Store this version after the finished ones. Any other unfinished one was abandoned."""
        finished = [version for version in self.read_all(run) if version.step]
        versions = {version.name: version for version in [*finished, self]}
        dumps = [version.model_dump(mode="json") for version in versions.values()]
        ownership.write_json(run / RECORD, {"format_version": FORMAT_VERSION, "versions": dumps})
