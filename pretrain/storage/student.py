"""What an export does for a student: adds its teacher's kind of head, and drops unused tokens."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from backbones import sentence
from backbones.folders import sentence_files
from data_utils.support.files import json_text
from data_utils.tokenizing.tokenizer import Tokenizer
from data_utils.tokenizing.trimming import write_trimmed
from pretrain.tasks.distil import STUDENT_FILE
from pretrain.tasks.teacher import TASK_FILE

TASK_HEAD = "distil.head.student.model."
PROJECTION = "distil.head.projection.weight"
PIPELINES = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
}


def finish_student(
    folder: Path, model: Any, task_state: Mapping[str, Any], *, is_distilled: bool
) -> None:
    """Complete the export of `model` in `folder`, if it is a student."""
    if not (folder / STUDENT_FILE).is_file():
        return
    student = json.loads((folder / STUDENT_FILE).read_bytes())
    (folder / STUDENT_FILE).unlink()
    if not is_distilled:  # The file came with the start, which was another run's student.
        return
    names = [name for name in task_state if name.startswith(TASK_HEAD)]
    head = {name.removeprefix(TASK_HEAD): task_state[name] for name in names}
    if head:
        _add_head(folder, model, head, student)
    if PROJECTION in task_state:
        _add_projection(folder, task_state[PROJECTION])
    config = json.loads((folder / "config.json").read_bytes())
    config |= {key: rate for key, rate in student["dropout"].items() if key in config}
    if student["token_ids"]:
        config |= _keep_tokens(folder, student["token_ids"], config)
    (folder / "config.json").write_bytes(json_text(config).encode())


def task_pipeline(model: Any) -> str | None:
    """What a student is good for, in the words of a model card, if its teacher was fine-tuned."""
    auto_class = json.loads(model.side_files.get(STUDENT_FILE, "{}")).get("auto_class")
    return PIPELINES.get(auto_class)


def _add_head(folder: Path, model: Any, head: dict[str, Any], student: dict[str, Any]) -> None:
    import torch
    import transformers

    from backbones.pretrained import from_config, save_pretrained
    from backbones.task_head import with_head

    config = with_head(model.config, student["head"])
    vars(config).pop("untrained_heads", None)
    with torch.random.fork_rng([]):
        task_model = from_config(getattr(transformers, student["auto_class"]), config)
    # The encoder's pretraining heads have no place in it.
    task_model.load_state_dict(model.state_dict() | head, strict=False)
    save_pretrained(task_model, folder)
    if student["task"]:
        (folder / TASK_FILE).write_bytes(json_text(student["task"]).encode())


def _add_projection(folder: Path, matrix: Any) -> None:
    """A narrower embedder maps its vectors to its teacher's."""
    files = sentence.with_projection(sentence_files(folder), matrix.numpy())
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _keep_tokens(folder: Path, ids: Sequence[int], config: dict[str, Any]) -> dict[str, Any]:
    """Drop the other tokens from the tokenizer and the weights. Returns the config's changes."""
    from safetensors.torch import load, save

    write_trimmed(Tokenizer(folder), ids, folder)
    file = folder / "model.safetensors"
    tensors = load(file.read_bytes())
    for name, tensor in tensors.items():
        if tensor.shape[:1] == (config["vocab_size"],):
            tensors[name] = tensor[list(ids)]
    file.write_bytes(save(tensors, metadata={"format": "pt"}))
    new_ids = {old: new for new, old in enumerate(ids)}
    controls = {key: new_ids.get(id_) for key, id_ in config.items() if key.endswith("_token_id")}
    return controls | {"vocab_size": len(ids)}
