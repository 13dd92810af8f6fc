"""What a run is: all that its weights depend on. It is stored as run.json, and in each checkpoint.

A spec is compiled from the settings once. A later command is checked against the stored spec, and
may only append stages to it. A field that may change says so with `MayChange`.
"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self, TypedDict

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
KEY_DIGITS = 12  # of a store's content key, which are enough to tell it from any other


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class StageSpec(Record):
    """Consecutive steps of one shape. Once begun, no branch can change its unmarked fields."""

    name: str
    seq_length: int
    batch_size: Annotated[int, IN_A_BRANCH]
    steps: Annotated[dict[str, int], IN_A_BRANCH]  # by the tasks that share a step, joined with +
    rows: Annotated[dict[str, int], IN_A_BRANCH]  # by corpus
    always: Annotated[list[str], IN_A_BRANCH]  # the tasks that join every step
    loss_weights: Annotated[dict[str, float], IN_A_BRANCH]  # those that are not 1
    lr: Annotated[float, IN_A_BRANCH]
    rewarm: Annotated[bool, IN_A_BRANCH]
    masking: Annotated[Masking, IN_A_BRANCH]
    mask_rate: Annotated[float, IN_A_BRANCH]
    max_preds_per_seq: Annotated[int | None, IN_A_BRANCH]
    micro_batch_size: Annotated[int | None, ANY_TIME] = None
    appended: Annotated[bool, ANY_TIME] = False  # It was added to a run that had begun.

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


class CorpusRef(Record):
    """A corpus, which is known by the content of its token store."""

    key: str
    paths: list[str] = []  # of its text
    store: str | None = None  # where its store last lay
    readers_version: int = 0
    # The key of all its text, where `key` leaves out scored passages or earlier documents.
    whole_key: str | None = None
    split: list[float] | None = None  # where it is not the run's


class DataSpec(Record):
    split: list[float]  # the shares of each corpus for training, validation and testing
    groups_near_copies: bool = True  # They fall on one side of the split, as exact copies do.
    train: dict[str, CorpusRef]
    valid: dict[str, CorpusRef]  # the sets of `valid_data`
    test: dict[str, CorpusRef]


class TaskSpec(Record):
    options: dict[str, JsonValue]
    digest: str | None = None  # of the data or the teacher that the task reads


class StartSpec(Record):
    """What `init` meant when the run began."""

    commit: str | None = None  # of a model from the hub
    weights_digest: str | None = None  # of a folder
    checkpoint: str | None = None  # of a run, which may have gone on since
    new_vocabulary: bool = False  # The run's tokenizer is not its start's.
    digests: dict[str, str] = {}  # of the files and folders that may move, by their setting


class Parent(Record):
    """The run that a branch came from."""

    id: str
    name: str
    step: int
    tokens: int
    changes: list[str]


class StageSummary(TypedDict):
    name: str
    steps: int
    tasks: dict[str, int]  # tokens, by the tasks that share a step, joined with +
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


class RunSpec(Record):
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
    automatic: dict[str, int | float] = {}  # what the settings that were `auto` came to
    stages: list[StageSpec]  # as they are trained; the one in which a branch began is in pieces
    asked: list[StageSpec] | None = None  # as the settings have them, where a branch's differ

    @property
    def asked_stages(self) -> list[StageSpec]:
        return self.asked or self.stages

    @property
    def steps(self) -> int:
        return sum(stage.step_count for stage in self.stages)


def summarise(stages: list[StageSpec]) -> PlanSummary:
    """The stages as people and scripts are shown them, with the pieces of a stage joined."""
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
    """A model's or a file's name, fit to be shared: a local path keeps only its last part."""
    return Path(name).name if Path(name).is_absolute() else name
