"""What makes a run the same run: all that its weights depend on, as a flat record that a resume is checked against.

A resume may add entries, which is how stages are appended. It may not change or drop one. A branch may, as
long as its weights, its optimiser's state and its place in each corpus keep their meaning.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.batching.corpora import Data, split_shares
from pretrain.planning.plan import Plan
from pretrain.planning.settings import ModelSettings, OptimiserSettings, Settings
from pretrain.text.documents import Corpus

Identity = dict[str, Any]

ONLY_HOW = {
    "attention",
    "checkpoint_activations",
    "compile",
    "apex_layer_norm",
    "micro_batch_size",
}  # the work is done
PER_STAGE = {"batch_size", "lr"}
FIXED = [
    *(
        name
        for name in (*ModelSettings.model_fields, *OptimiserSettings.model_fields)
        if name not in ONLY_HOW | PER_STAGE
    ),
    *("always_mlm", "no_aux", "tokenizer", "vocab_size", "eval_rows"),
    *("task_edition", "new_words", "transfer_vocabulary", "final_mask_rate"),
]
NOT_IN_A_BRANCH = {
    *(ModelSettings.model_fields.keys() - {"hidden_dropout", "attention_dropout", "freeze_layers"}),
    *(
        "optimizer",
        "seed",
        "split",
        "eval_rows",
        "tokenizer",
        "vocab_size",
        "new_words",
        "transfer_vocabulary",
    ),
}
NOT_IN_A_BEGUN_STAGE = ("name", "seq_length", "train_data")
MAY_MOVE = ("init", "tokenizer", "bert_config_file")
WITH_CONTENT = " with content "
MOST_NAMED = 3


def of_settings(settings: Settings, plan: Plan) -> Identity:
    identity: Identity = {name: getattr(settings, name) for name in FIXED}
    identity |= {name: located(identity[name]) for name in MAY_MOVE if identity[name]}
    identity["split"] = [
        round(share / sum(split_shares(settings)), 12) for share in split_shares(settings)
    ]
    for number, stage in enumerate(plan.asked, 1):
        values = {
            "batch_size": stage.batch_size,
            **vars(stage.style),
            "lr": stage.lr,
            "rewarm": stage.rewarm,
        }
        values |= {
            "name": stage.name,
            "tasks": [f"{key}: {tokens}" for key, tokens in stage.budgets().items()],
        }
        identity |= {f"{name} in stage {number}": value for name, value in values.items()}
    for name, task in plan.tasks.items():
        identity[f"loss_weights of {name}"] = settings.loss_weights.get(name, 1.0)
        # A task's files are known by their content, not their place.
        options = {
            key: value
            for key, value in task.options.model_dump().items()
            if key not in ("data", "valid_data")
        }
        identity |= {f"{name}_{key}": value for key, value in options.items()}
    return dict(json.loads(json.dumps(identity)))


def of_data(plan: Plan, data: Data) -> Identity:
    identity: Identity = {}
    for number, stage in enumerate(plan.asked, 1):
        corpora = [data.batcher.corpora[source] for source in stage.mix.sources]
        identity[f"train_data in stage {number}"] = [_describe(corpus) for corpus in corpora]
        identity[f"the rows from each corpus in stage {number}"] = list(stage.mix.rows)
    identity |= {
        f"the data of {name}": digest
        for name, task in plan.tasks.items()
        if (digest := task.identity())
    }
    # By content alone, so that a corpus may move or be given as its store, and sets may be added.
    for kind, sets in (("valid_data", data.valid), ("test_data", data.test)):
        identity |= {
            f"the {kind} with content {corpus.store.key[:12]}": "given" for corpus in sets.values()
        }
    return identity


def _describe(corpus: Corpus) -> str:
    return f"{corpus.tokens:,} tokens with content {corpus.store.key[:12]}"


def store_keys(data: Identity) -> list[str]:
    """The beginnings of the keys of the stores that a run has read."""
    return re.findall(rf"{WITH_CONTENT}(\w+)", json.dumps(data))


def located(name: str) -> str:
    """A name, and for a local file or folder a sample of its content, by which it is known after a move."""
    if not (path := Path(name)).exists():
        return name
    return f"{name}{WITH_CONTENT}{_sample(sorted(path.iterdir()) if path.is_dir() else [path])}"


def model_content(name: str) -> str | None:
    """A sample of a local model's config and weights, which an edit to its card leaves as it is."""
    files = [
        file
        for pattern in ("*config.json", "*.safetensors", "*.bin")
        for file in Path(name).glob(pattern)
    ]
    return _sample(sorted(files)) if files else None


def _sample(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            for share in (0, 0.5, 0.9):
                stream.seek(int(share * file.stat().st_size))
                digest.update(stream.read(1 << 20))
    return digest.hexdigest()[:12]


def _same(name: str, before: Any, now: Any) -> bool:
    if name not in MAY_MOVE or not (before and now):
        return bool(before == now)
    # A resume reads none of these, so they may have moved, changed or gone. Once gone, a path is no longer absolute.
    (old_path, _, old_content), (path, _, content) = (
        before.partition(WITH_CONTENT),
        now.partition(WITH_CONTENT),
    )
    return bool(content and content == old_content) or old_path in (
        path,
        str(Path(path).absolute()),
    )


class Change(NamedTuple):
    text: str
    in_a_branch: bool  # whether a branch can take it


def changes(before: Identity, now: Identity, stages_begun: int) -> list[Change]:
    # A setting that is newer than the record had its default.
    before = (
        {name: Settings.model_fields[name].default for name in FIXED} | {"task_edition": 1} | before
    )
    found = []
    for name, old in before.items():
        if name in now and _same(name, old, now[name]):
            continue
        allowed = name not in NOT_IN_A_BRANCH
        if (stage := re.fullmatch(r"(\w+) in stage (\d+)", name)) and int(stage[2]) <= stages_begun:
            adds_corpora = stage[1] == "train_data" and now.get(name, [])[: len(old)] == old
            allowed = stage[1] not in NOT_IN_A_BEGUN_STAGE or adds_corpora
        found.append(Change(f"{name} was {old}, now {now.get(name, 'absent')}", allowed))
    # The rows follow from the budget and the batch size, and say nothing new where either has changed.
    return [change for change in found if not change.text.startswith("the rows from")] or found


def listed(found: list[Change]) -> str:
    more = f"; and {len(found) - MOST_NAMED} more" if found[MOST_NAMED:] else ""
    return "; ".join(change.text for change in found[:MOST_NAMED]) + more
