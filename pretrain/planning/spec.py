"""The spec of a run: all that its weights depend on. It is stored in run.json and checkpoints.

A spec is compiled from the settings once. A later command is checked against the stored spec, and
may only append stages to it. A field that may change is annotated with `MayChange`.
"""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, JsonValue

from pretrain.planning.settings import (
    ANY_TIME,
    IN_A_BRANCH,
    ModelSettings,
    OptimiserSettings,
    VocabularySettings,
)
from pretrain.text.example import Masking, RowFormat

FORMAT_VERSION = 2
KEY_DIGITS = 12  # Enough digits of a store's content key to identify it.


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class StageSpec(Frozen):
    """Consecutive steps with one batch shape. Unannotated fields are fixed once it has started."""

    name: str
    seq_length: int
    batch_size: Annotated[int, IN_A_BRANCH]
    steps: Annotated[dict[str, int], IN_A_BRANCH]  # By entry: tasks joined with +.
    rows: Annotated[dict[str, int], IN_A_BRANCH]  # By corpus.
    always: Annotated[list[str], IN_A_BRANCH]  # The tasks that join every step.
    loss_weights: Annotated[dict[str, float], IN_A_BRANCH]  # Only those that are not 1.
    lr: Annotated[float, IN_A_BRANCH]
    rewarm: Annotated[bool, IN_A_BRANCH]
    masking: Annotated[Masking, IN_A_BRANCH]
    mask_rate: Annotated[float, IN_A_BRANCH]
    max_preds_per_seq: Annotated[int | None, IN_A_BRANCH]
    micro_batch_size: Annotated[int | None, ANY_TIME] = None
    appended: Annotated[bool, ANY_TIME] = False  # Whether it was added after the run started.

    @classmethod
    def for_scoring(cls, style: RowFormat, batch_size: int, micro_batch_size: int | None) -> Self:
        """Return a stage with no steps, which only gives a validator its batch shape."""
        shape: dict[str, Any] = asdict(style) | {
            "batch_size": batch_size,
            "micro_batch_size": micro_batch_size,
        }
        return cls(
            name="", steps={}, rows={}, always=[], loss_weights={}, lr=0, rewarm=False, **shape
        )

    @property
    def style(self) -> RowFormat:
        return RowFormat(self.seq_length, self.masking, self.mask_rate, self.max_preds_per_seq)

    @property
    def step_count(self) -> int:
        return sum(self.steps.values())

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.seq_length

    @property
    def tokens(self) -> int:
        return self.step_count * self.step_tokens

    @property
    def budgets(self) -> dict[str, int]:
        """The tokens of each entry of `steps`."""
        return {entry: count * self.step_tokens for entry, count in self.steps.items()}


class CorpusRef(Frozen):
    """A corpus, identified by the content of its token store."""

    key: str
    paths: list[str] = []  # The text files.
    store: str | None = None  # The last known location of the store.
    readers_version: int = 0
    # The key of the unfiltered store, if scored passages or earlier documents were removed.
    whole_key: str | None = None
    removed: list[str] = []  # The encoded token ranges of each removal, to rebuild a lost store.
    split: list[float] | None = None  # Set only if it differs from the run's.


class DataSpec(Frozen):
    split: list[float]  # The shares of each corpus for training, validation and testing.
    groups_near_copies: bool = True  # Whether near-duplicates stay on one side of the split.
    train: dict[str, CorpusRef]
    valid: dict[str, CorpusRef]  # The sets of `valid_data`.
    test: dict[str, CorpusRef]


class TaskSpec(Frozen):
    options: dict[str, JsonValue]
    digest: str | None = None  # Of the data or the teacher that the task reads.


class StartSpec(Frozen):
    """Identifies the model that `init` named when the run started."""

    commit: str | None = None  # For a hub model.
    weights_digest: str | None = None  # For a local folder.
    checkpoint: str | None = None  # For another run, which may have trained on since.
    new_vocabulary: bool = False  # Whether the run changed the starting model's tokenizer.
    digests: dict[str, str] = {}  # Of the files and folders that may move, by setting.


class Parent(Frozen):
    """The run that a branch came from."""

    id: str
    name: str
    step: int
    tokens: int
    changes: list[str]


class StageSummary(TypedDict):
    name: str
    steps: int
    tasks: dict[str, int]  # Tokens by entry.
    tokens: int
    batch_size: int
    seq_length: int
    lr: float
    rewarm: bool
    data: list[str]
    always: list[str]


class PlanSummary(TypedDict):
    """What `plan --json` prints."""

    stages: list[StageSummary]
    steps: int
    tokens: int
    always: list[str]


class RunSpec(Frozen):
    format_version: Literal[2] = 2
    id: str
    parent: Parent | None = None
    start: StartSpec
    model: ModelSettings
    vocabulary: VocabularySettings
    optimizer: OptimiserSettings
    data: DataSpec
    tasks: dict[str, TaskSpec]
    eval_rows: int
    no_aux: bool
    final_mask_rate: float | None
    starts_from_embedder: bool = False
    is_classifier: bool = False  # Whether the run was given `labels`.
    cpu_bf16: bool = False  # Whether `precision: auto` began the run in bf16 on a CPU.
    automatic: dict[str, int | float] = {}  # The values chosen for settings that were `auto`.
    stages: list[StageSpec]  # As trained. A branch splits the stage in which it starts.
    asked: list[StageSpec] | None = None  # As configured, if that differs from `stages`.

    @property
    def pinned_init(self) -> str | None:
        """The starting model's name. A hub model's has the commit that the run began with."""
        init, commit = self.model.init, self.start.commit
        return f"{init.partition('@')[0]}@{commit}" if init and commit else init

    @property
    def asked_stages(self) -> list[StageSpec]:
        return self.asked or self.stages

    @property
    def steps(self) -> int:
        return sum(stage.step_count for stage in self.stages)


def summarise(stages: list[StageSpec]) -> PlanSummary:
    """Summarise the stages for display, joining the pieces of a stage that a branch has split."""
    summaries: list[StageSummary] = []
    for name in dict.fromkeys(stage.name for stage in stages):
        pieces = [stage for stage in stages if stage.name == name]
        last = pieces[-1]
        summaries.append(
            {
                "name": name,
                "steps": sum(piece.step_count for piece in pieces),
                "tasks": dict(sum((Counter(piece.budgets) for piece in pieces), Counter[str]())),
                "tokens": sum(piece.tokens for piece in pieces),
                "batch_size": last.batch_size,
                "seq_length": last.seq_length,
                "lr": last.lr,
                "rewarm": pieces[0].rewarm,
                "data": list(last.rows),
                "always": last.always,
            }
        )
    return {
        "stages": summaries,
        "steps": sum(stage.step_count for stage in stages),
        "tokens": sum(stage.tokens for stage in stages),
        "always": [task for task in stages[0].always if all(task in s.always for s in stages)],
    }


def without_folders(name: str) -> str:
    """Return a name that is safe to share: a local path keeps only its last part."""
    return Path(name).name if Path(name).is_absolute() else name
