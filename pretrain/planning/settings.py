"""Every setting of a run.

Each field is a YAML key and a flag, and its description is its help text and its line in the docs.
The model, vocabulary and optimiser sections are stored with a run. A field of theirs that may
change after the run has started is annotated with `MayChange`.
"""

import re
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    create_model,
)

from backbones.families import FAMILIES
from data_utils.readers.options import TaskReading
from data_utils.readers.reading import ReadSettings
from data_utils.support.options import (
    CommaList,
    Count,
    FilePath,
    Pairs,
    Paths,
    Section,
    anchored,
    setting,
    split_commas,
)
from glue_eval.config import GlueSettings
from pretrain.tasks.labelled import LabelledTask
from pretrain.text.example import Masking

S = TypeVar("S", bound=Section)
AUTO = "auto"
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class MayChange(Enum):
    """When a setting may differ from the value that the run has stored. By default, never."""

    NEVER = "never"
    IN_A_BRANCH = "in a branch"
    ANY_TIME = "any time"  # The weights do not depend on it, or it is checked in another form.
    BY_MOVING = "by moving"  # It names a file or a folder, which is identified by its content.


IN_A_BRANCH = MayChange.IN_A_BRANCH
ANY_TIME = MayChange.ANY_TIME
BY_MOVING = MayChange.BY_MOVING


def _parse_duration(value: object) -> object:
    """Read 90m, 23.5h and 1:30:00 as seconds."""
    text = str(value)
    with_unit = re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text)
    if with_unit:
        return float(with_unit[1]) * SECONDS[with_unit[2]]
    if re.fullmatch(r"\d+(:[0-5]?\d){1,2}", text):
        return sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
    return value


def _known_family(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"should be one of {', '.join(FAMILIES)}")
    return name


def _parse_split(value: object) -> object:
    return split_commas(re.sub("[/:]", ",", value) if isinstance(value, str) else value)


def _anchor_task(task: str, info: ValidationInfo) -> str:
    """Make the path in `PATH` or `name=PATH` absolute, as `FilePath` does."""
    name, path = split_task_name(task)
    return name + anchored(path) if info.context else task


def split_task_name(task: str) -> tuple[str, str]:
    """Split `name=PATH` into `name=` and the path. A bare path has an empty name."""
    path = re.sub(r"^[\w.-]+=", "", task)
    return task.removesuffix(path), path


Auto = Literal["auto"]
Positive = Annotated[Count, Field(gt=0)]
Length = Annotated[Count, Field(ge=16)]
Rate = Annotated[float, Field(gt=0, lt=1)]
NonNegative = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0)]
Budgets = Annotated[dict[str, Count], Pairs]
LossWeights = Annotated[dict[str, NonNegative], Pairs]
CorpusWeights = Annotated[dict[FilePath, Annotated[float, Field(gt=0)]], Field(min_length=1)]
NamedSets = Paths | dict[str, Paths]
Shares = Annotated[
    list[NonNegative], BeforeValidator(_parse_split), Field(min_length=1, max_length=3)
]
LabelledFile = Annotated[
    LabelledTask.Options,
    BeforeValidator(lambda value: {"data": value} if isinstance(value, str) else value),
]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Family = Annotated[str, AfterValidator(_known_family)]
OptimiserName = Literal["adamw", "muon", "lamb", "apex_adam", "apex_lamb"]
Decay = Literal["linear", "cosine", "constant", "wsd"]
Schedule = Literal["sum", "alternating", "incremental", "sequential", "continual"]


class StageSettings(Section):
    """An item of `stages`. A field that is None takes the run's value."""

    tasks: Budgets
    name: str | None = None
    rewarm: bool = False
    always_mlm: bool | None = None
    loss_weights: LossWeights | None = None
    seq_length: Length | None = None
    batch_size: Positive | None = None
    micro_batch_size: Positive | None = None
    train_data: Paths | CorpusWeights | None = None
    split: Shares | None = None  # Applies to the corpora that this stage introduces.
    replay: Annotated[float, Field(ge=0, lt=1)] | None = None  # The share of earlier corpora.
    masking: Masking | None = None
    mask_rate: Rate | None = None
    max_preds_per_seq: Positive | None = None
    lr: Annotated[float, Field(gt=0)] | None = None


class ScheduleSettings(Section):
    """Schedule"""

    stages: list[StageSettings] | None = setting(
        None, "explicit stages, each with `tasks: {name: tokens}`"
    )
    modes: Annotated[list[str], CommaList] | None = setting(
        None, "the tasks, in order, when there are no `stages`"
    )
    model_type: str | None = setting(None, "X means `modes: mlm,X`")
    schedule: Schedule | None = setting(
        None, "sum (the default), alternating, incremental, sequential or continual"
    )
    continual_learning: bool = setting(False, "short for `schedule: continual`")
    alternating: bool = setting(
        False, "short for `schedule: alternating`; with `incremental`, its tasks take turns"
    )
    incremental: bool = setting(False, "short for `schedule: incremental`")
    train_tokens: Auto | Positive | None = setting(
        None, "tokens per epoch, or `auto`; `stages` are scaled to it"
    )
    passes: float | None = setting(
        None, "in place of `train_tokens`: passes over the first corpus", gt=0
    )
    task_data: Paths = setting([], "your task's own text or folder, for a last stage of MLM")
    task_passes: float = setting(10, "that stage's passes over `task_data`", gt=0)
    epochs: Positive = setting(1, "the run's total is `train_tokens` x `epochs`")
    add_tasks: Budgets = setting(
        {}, "append a stage for each `task=tokens`, with ERNIE's replay of earlier tasks"
    )
    for_embedder: dict[str, Any] = setting(
        {}, "settings that apply if `init` is an embedder, unless your flags name the tasks"
    )
    for_encoder: dict[str, Any] = setting({}, "as `for_embedder`, for any other start")
    always_mlm: bool = setting(True, "MLM joins every step")
    no_aux: bool = setting(
        False, "keep the tasks' inputs and drop every loss but MLM's, as a control"
    )
    loss_weights: LossWeights = setting({}, "`task=weight`; 1 if absent")
    task_modules: Annotated[list[str], OneOrMany] = setting(
        [], "Python files or modules that define tasks of your own"
    )
    labelled_tasks: Annotated[dict[str, LabelledFile], Pairs] = setting(
        {}, "`name=file`: labelled data as a task"
    )


if TYPE_CHECKING:

    class LabelReading(Section):
        group_key: str | None = None

else:
    # How a labelled file is read. The other fields of `TaskReading` are corpus settings too.
    LabelReading = create_model(
        "LabelReading",
        __base__=Section,
        **{
            name: (field.annotation, field)
            for name, field in TaskReading.model_fields.items()
            if name not in ReadSettings.model_fields and not name.startswith("split")
        },
    )


class LabelSource(Section):
    labels: FilePath | None = setting(
        None, "a labelled file or a task's folder: the run trains and ships a model for it"
    )
    unlabelled_tokens: Annotated[Count, Field(ge=0)] = setting(
        300_000, "with `labels`, unlabelled text is sampled up to this many tokens"
    )


class LabelSettings(LabelReading, LabelSource):
    """Labels"""


class ModelSettings(Section):
    """Model"""

    init: Annotated[FilePath | None, BY_MOVING] = setting(
        None, "a hub name, model folder, run or checkpoint to start from (random weights)"
    )
    # `distil` identifies its teacher by the weights, so the name may change.
    teacher: Annotated[FilePath | None, ANY_TIME] = setting(
        None,
        "the frozen model or run that `distil` learns from, and the default of `init`; with "
        "`labels`, a larger embedder that helps to make the pseudo-labels",
    )
    keep_layers: Positive | None = setting(
        None, "start from this many layers of `init` or the teacher, evenly spaced"
    )
    pretrained_bert: bool = setting(
        False, "start from the model that `tokenizer` names (bert-base-uncased if none)"
    )
    family: Family | None = setting(None, f"from scratch: {', '.join(FAMILIES)} (bert)")
    bert_config_file: Annotated[FilePath | None, BY_MOVING] = setting(
        None, "from scratch: a transformers config.json of such a family"
    )
    num_layers: Positive | None = setting(
        None, "from scratch: layers (as in the family's base model)"
    )
    hidden_size: Positive | None = setting(None, "from scratch: width (768)")
    num_attention_heads: Positive | None = setting(
        None, "from scratch: heads (one for each 64 of width)"
    )
    intermediate_size: Positive | None = setting(
        None, "from scratch: feed-forward width (in the family's proportion)"
    )
    max_position_embeddings: Positive | None = setting(
        None, "from scratch: position rows (for 512 tokens or more)"
    )
    hidden_dropout: Annotated[float | None, IN_A_BRANCH] = setting(
        None, "dropout on hidden states (the model's own)", ge=0, lt=1
    )
    attention_dropout: Annotated[float | None, IN_A_BRANCH] = setting(
        None, "dropout on attention weights (the model's own)", ge=0, lt=1
    )
    pooling: Literal["mean", "cls"] | None = setting(
        None, "how an embedder makes one vector: mean or cls (the model's own, or else mean)"
    )
    prompts: dict[Literal["query", "document"], str] = setting(
        {}, "what an embedder puts before a `query` and a `document` (the model's own)"
    )
    task_embeddings: bool = setting(
        False, "add a learned vector for each active task to the input embeddings"
    )
    freeze_layers: Annotated[int | None, IN_A_BRANCH] = setting(
        None, "freeze the embeddings and this many of the lowest layers", ge=0
    )
    attention: Annotated[Literal["auto", "unpadded", "dense"], ANY_TIME] = setting(
        "auto", "unpadded, dense, or auto to choose by device"
    )
    checkpoint_activations: Annotated[bool, ANY_TIME] = setting(
        False, "recompute each layer in the backward pass, to save memory"
    )
    compile: Annotated[bool, ANY_TIME] = setting(False, "run the layers through torch.compile")
    apex_layer_norm: Annotated[bool, ANY_TIME] = setting(False, "use NVIDIA apex's FusedLayerNorm")


class VocabularySettings(Section):
    """Vocabulary"""

    tokenizer: Annotated[FilePath | None, BY_MOVING] = setting(
        None, "a hub name or folder (that of `init`, or else trained on the corpus)"
    )
    tokenizer_model_type: FilePath | None = setting(None, "another name for `tokenizer`")
    vocab_size: Positive | None = setting(
        None, "the size of a tokenizer trained on the corpus (30522)"
    )
    new_words: Positive | None = setting(
        None, "add this many tokens, mined from the corpus, to `init`'s vocabulary"
    )
    transfer_vocabulary: bool = setting(
        False, "let `tokenizer`, or one trained with `vocab_size`, replace `init`'s"
    )


class DataSettings(ReadSettings):
    """Data"""

    train_data: Paths | CorpusWeights = setting(
        [], "files, folders, globs or a prepared store; or `{corpus: weight}` for several"
    )
    replay_data: Paths = setting(
        [], "general text to mix into every stage, so that it is not forgotten"
    )
    replay_share: Rate = setting(0.1, "the share of rows that come from `replay_data`")
    valid_data: NamedSets = setting([], "held-out text, or `{name: paths}` for several sets")
    test_data: NamedSets = setting([], "as `valid_data`, but scored once, at the end")
    split: Shares | None = setting(
        None, "shares of each corpus for train,valid,test (99,1; 1 with `valid_data`)"
    )
    cache_dir: FilePath | None = setting(None, "where token stores and downloads go")
    num_workers: int | None = setting(
        None, "processes per rank that build batches (2 on a GPU, else 0)", ge=0
    )
    seq_length: Auto | Length = setting(128, "tokens in a row, or `auto`")
    masking: Masking = setting("token", "what is masked together: token, word, span or knowledge")
    mask_rate: Rate = setting(0.15, "the share of tokens that are masked")
    final_mask_rate: Rate | None = setting(
        None, "the rate moves linearly to this over each learning-rate cycle"
    )
    max_preds_per_seq: Positive | None = setting(None, "the most masked tokens in a row")
    phrase_file: FilePath | None = setting(
        None, "your own phrases for `knowledge` masking, one a line"
    )
    lazy_loader: bool = setting(True, "olfmlm's flag; it has no effect")
    loose_json: bool = setting(True, "olfmlm's flag; it has no effect")


class OptimiserSettings(Section):
    """Optimiser"""

    # These three are only defaults for the stages, which are stored and checked themselves.
    batch_size: Annotated[Auto | Positive, ANY_TIME] = setting(
        32, "rows in a step, over all ranks, or `auto`"
    )
    micro_batch_size: Annotated[Positive | None, ANY_TIME] = setting(
        None, "the most rows in one forward pass (a rank's whole share)"
    )
    lr: Annotated[Auto | Annotated[float, Field(gt=0)], ANY_TIME] = setting(
        1e-4, "the peak learning rate, or `auto`"
    )

    optimizer: OptimiserName = setting("adamw", "or muon, lamb, apex_adam, apex_lamb")
    warmup: Annotated[float, IN_A_BRANCH] = setting(
        0.01, "the fraction of each learning-rate cycle's tokens that warms up", ge=0, le=1
    )
    lr_decay_style: Annotated[Decay, IN_A_BRANCH] = setting(
        "linear", "linear, cosine, constant, or wsd: constant and then a cooldown"
    )
    cooldown: Annotated[float, IN_A_BRANCH] = setting(
        0.2, "with wsd, the last share of a cycle, in which the rate falls", gt=0, le=1
    )
    blend_cost: Annotated[Auto | Annotated[float, Field(ge=0, lt=1)], IN_A_BRANCH] = setting(
        0.0,
        "average the final and initial weights at export, giving up at most this fraction of the "
        "validation gain; or `auto`",
    )
    weight_decay: Annotated[float, IN_A_BRANCH] = setting(
        0.01, "decoupled; biases and norms have none", ge=0
    )
    adam_beta1: Annotated[float, IN_A_BRANCH] = setting(
        0.9, "decay of the first moment", ge=0, lt=1
    )
    adam_beta2: Annotated[float, IN_A_BRANCH] = setting(
        0.999, "decay of the second moment", ge=0, lt=1
    )
    adam_eps: Annotated[float, IN_A_BRANCH] = setting(
        1e-6, "added to the second moment's root", gt=0
    )
    clip_grad: Annotated[float, IN_A_BRANCH] = setting(
        1.0, "the largest gradient norm; 0 for no clipping", ge=0
    )
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], IN_A_BRANCH] = setting(
        "auto", "fp32, bf16, fp16, or auto to choose by device"
    )
    seed: int = setting(1234, "for weights, data order, masks and dropout", ge=0, lt=2**63)


if TYPE_CHECKING:
    HarnessFields = GlueSettings
else:
    # The fields without their cross-checks, which run once `config` and the run have added theirs.
    HarnessFields = create_model(
        "HarnessFields",
        __base__=Section,
        **{
            name: (field.annotation, field)
            for name, field in GlueSettings.model_fields.items()
            if name not in ("model", "save")
        },
    )


class FineTuningSettings(HarnessFields):
    """The `glue` block: the harness's settings but for `model` and `save`, and three more."""

    config: FilePath | None = None  # A harness config, which the block's other keys override.
    each_stage: bool = False  # Also score the model at the end of each earlier stage.
    demo_task: bool = False  # Score a small task drawn from the built-in corpus, in place of GLUE.


class RunSettings(Section):
    """Run"""

    save: FilePath | None = setting(None, "the run's folder")
    load: FilePath | None = setting(
        None, "branch from this checkpoint or run into `save`, with any changed settings"
    )
    save_iters: Positive = setting(1000, "steps between checkpoints")
    keep_checkpoints: Positive = setting(
        2, "how many of the newest to keep, besides the stage ends and the best"
    )
    time_limit: Seconds | None = setting(
        None, "save and stop after this many seconds, or `90m`, `23.5h`, `1:30:00`"
    )
    patience: Positive | None = setting(
        None, "end the run after this many validations with no new best"
    )
    max_skipped_steps: Positive = setting(20, "stop after this many non-finite steps in a row")
    log_interval: Positive | None = setting(
        None, "tokens between log lines (a twentieth of a stage, up to 100 steps)"
    )
    eval_tokens: Positive | None = setting(
        None, "tokens between validations (2,000 steps), besides the stage ends"
    )
    eval_rows: Positive = setting(256, "rows on which each task is scored, for each held-out set")
    tensorboard: bool = setting(False, "also log to `<save>/tensorboard`")
    wandb_project: str | None = setting(None, "also log to this Weights & Biases project")
    score_on: Annotated[list[Annotated[str, AfterValidator(_anchor_task)]], OneOrMany] = setting(
        [], "your own tasks: the result and the start are fine-tuned on them and compared"
    )
    glue: FineTuningSettings | None = setting(
        None, "score the result: `config`, `each_stage` and any `glue_eval` setting"
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "cpu, cuda, mps, or auto: a GPU if there is one"
    )
    distributed_backend: Literal["nccl", "gloo"] | None = setting(None, "nccl or gloo (by device)")
    distributed_timeout_s: float = setting(
        1800, "how long a rank waits for the others within a step", gt=0
    )
    local_rank: int | None = setting(None, "this process's GPU (torchrun's LOCAL_RANK)", ge=0)


SECTIONS = (
    ScheduleSettings,
    LabelSettings,
    ModelSettings,
    VocabularySettings,
    DataSettings,
    OptimiserSettings,
    RunSettings,
)


class Settings(
    RunSettings,
    OptimiserSettings,
    DataSettings,
    VocabularySettings,
    ModelSettings,
    LabelSettings,
    ScheduleSettings,
):
    """All of a run's settings. `load_settings` returns a subclass with the tasks' options too."""

    _given_stages: list[StageSettings] | None = PrivateAttr(None)

    @property
    def given_stages(self) -> list[StageSettings] | None:
        """`stages` as the user wrote it, before the schedule was expanded into that field."""
        return self._given_stages

    @property
    def budget_depends_on_corpus(self) -> bool:
        return bool(self.passes or self.task_data or self.train_tokens == AUTO)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_stages(self, stages: list[StageSettings]) -> Self:
        """Return these settings as if the user had given `stages`."""
        settings = self.replace(stages=stages)
        settings._given_stages = stages
        return settings

    def section(self, kind: type[S]) -> S:
        """Return the values of one section."""
        return kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields})

    def of_stage(self, stage: StageSettings, name: str) -> Any:
        """Return the stage's value of a setting, or else the run's."""
        own = getattr(stage, name)
        return getattr(self, name) if own is None else own
