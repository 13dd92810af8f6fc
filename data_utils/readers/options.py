"""Settings that say how to read labelled files."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from data_utils.readers.reading import ReadSettings
from data_utils.support.options import CommaList, FilePath, Section, setting, validate

Names = Annotated[list[str], CommaList]


class Decoding(Section):
    """How a file's bytes become rows."""

    encoding: str | None = setting(
        None, "The encoding, such as cp1252, of files that are not UTF-8 and have no BOM"
    )
    delim: str | None = setting(None, "The separator of a CSV file, such as ';' or tab")
    sheet: str | None = setting(None, "The sheet to read, if a workbook has data on several")
    skip_bad_records: bool = setting(False, "Skip and count rows that cannot be decoded or parsed")

    @property
    def reading(self) -> ReadSettings:
        return validate(ReadSettings, self.model_dump(include=set(ReadSettings.model_fields)))


class LabelledColumns(Decoding):
    """Which columns hold the texts and the label, and what the labels mean."""

    text_keys: Names | None = setting(
        None, "The one or two text columns; detected if unambiguous", min_length=1, max_length=2
    )
    label_key: str | None = setting(None, "The label column; detected if unambiguous")
    regression: bool | None = setting(
        None, "Whether labels are amounts to predict, or classes; detected if unambiguous"
    )
    unlabelled: Names | None = setting(
        None, "Labels that mean no label, such as -1 or N/A; [] makes every label a class"
    )
    case_sensitive: bool | None = setting(
        None, "Whether labels such as IT and it are different classes; detected if unambiguous"
    )

    @property
    def reading(self) -> ReadSettings:
        """The settings for reading the file. The text column's name helps to find the header."""
        text_key = self.text_keys[0] if self.text_keys else None
        return super().reading.model_copy(update={"text_key": text_key})


class TaskReading(LabelledColumns):
    """How to read and split a user's task. Set it for all tasks, or in one task's own block."""

    kind: str | None = setting(
        None,
        "classification, multilabel, regression, tagging or search; by default as the files show",
    )
    label_keys: Names = setting([], "The 0/1 columns of a multi-label task, one for each label")
    label_separator: str | None = setting(
        None, "What separates several labels in a cell; detected if unambiguous", min_length=1
    )
    blank_labels: Literal["none", "unlabelled"] | None = setting(
        None, "What a blank cell means in a multi-label task: none (no label applies) or unlabelled"
    )
    tag_names: Names = setting(
        [], "What numbered tags, or numbers in lists of labels, mean, from 0: O,B-PER,I-PER"
    )
    group_key: str | None = setting(
        None, "A column, such as a customer's, whose rows stay in one set when a file is split"
    )
    split: Annotated[list[Annotated[float, Field(ge=0)]], CommaList] = setting(
        [70, 15, 15], "The shares of train, dev and test in a task that has no dev file"
    )
    split_seed: int = setting(0, "Another seed gives another split")
    split_from: FilePath | None = setting(
        None, "The folder of earlier results, whose split the rows keep; by default save"
    )

    @field_validator("split")
    @classmethod
    def _three_shares(cls, shares: list[float]) -> list[float]:
        if len(shares) != 3 or not all(shares[:2]):
            raise ValueError("should be three shares, such as 70,15,15. Only the last may be 0")
        return shares


class ExtraTask(TaskReading):
    """A task in the user's own files."""

    folder: FilePath | None = setting(
        None, "The folder that holds any files not named here, as train.*, dev.* and test.*"
    )
    train: FilePath | None = setting(
        None, "The training file, which is split if there is no dev file"
    )
    dev: FilePath | None = setting(None, "The file to score, and to choose settings on")
    test: FilePath | None = setting(
        None, "A file that is scored once, after the setting and the epoch are chosen"
    )

    @model_validator(mode="after")
    def _has_files(self) -> Self:
        if not (self.train or self.dev or self.folder):
            raise ValueError("a file is required: give 'train', 'dev' or 'folder'.")
        return self
