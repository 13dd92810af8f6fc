"""The last steps of exporting a student or a classifier: add its head, and drop unused tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from backbones.folders import TASK_FILE, read_config_values, sentence_files, write_files
from backbones.sentence import with_projection
from data_utils.support.files import json_text
from data_utils.tokenizing.tokenizer import Tokenizer
from data_utils.tokenizing.trimming import write_trimmed
from pretrain.tasks.classify import head_matrix
from pretrain.tasks.distil import STUDENT_FILE

TASK_HEAD = "distil.head.student.model."
PROJECTION = "distil.head.projection.weight"


def finish_student(
    folder: Path, model: Any, task_state: Mapping[str, Any], *, is_student: bool
) -> None:
    """Complete the export of `model` in `folder`, if the model is a student."""
    if not (folder / STUDENT_FILE).is_file():
        return
    student = json.loads((folder / STUDENT_FILE).read_bytes())
    (folder / STUDENT_FILE).unlink()
    if not is_student:  # The file came with the starting model, which was another run's student.
        return
    names = [name for name in task_state if name.startswith(TASK_HEAD)]
    head = {name.removeprefix(TASK_HEAD): task_state[name] for name in names}
    if head:
        model = _add_head(folder, model, head, student)
    if PROJECTION in task_state:  # A narrower embedder maps its vectors to the teacher's.
        write_files(folder, with_projection(sentence_files(folder), task_state[PROJECTION].numpy()))
    if (matrix := head_matrix(task_state)) is not None:
        write_files(folder, with_projection(sentence_files(folder), matrix))
    if student["task"]:
        (folder / TASK_FILE).write_bytes(json_text(student["task"]).encode())
    config = read_config_values(folder)
    config |= {key: rate for key, rate in student["dropout"].items() if key in config}
    if student["token_ids"]:
        config |= _keep_tokens(folder, model, student["token_ids"], config)
    (folder / "config.json").write_bytes(json_text(config).encode())


def _add_head(folder: Path, model: Any, head: dict[str, Any], student: dict[str, Any]) -> Any:
    """Save the encoder with the task head in place of its pretraining heads, and return that."""
    import torch

    from backbones.pretrained import save_pretrained
    from backbones.task_head import new_task_model

    with torch.random.fork_rng([]):
        task_model = new_task_model(model.config, student["auto_class"], student["head"])
    task_model.load_state_dict(model.state_dict() | head, strict=False)
    save_pretrained(task_model, folder)
    return task_model


def _keep_tokens(
    folder: Path, model: Any, ids: Sequence[int], config: dict[str, Any]
) -> dict[str, Any]:
    """Drop all other tokens from the tokenizer and the weights, and return the config's changes."""
    from safetensors.torch import load, save

    write_trimmed(Tokenizer(folder), ids, folder)
    # Other tensors may have as many rows as the vocabulary by chance, so these go by their module.
    modules = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    by_token = {id(parameter) for module in modules for parameter in module.parameters()}
    file = folder / "model.safetensors"
    tensors = load(file.read_bytes())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # An MLM head may hold its decoder's bias once more, under a name of its own.
        is_bias = re.search(r"(predictions|lm_head)\.bias$", name)
        if name in tensors and (is_bias or id(parameter) in by_token):
            tensors[name] = tensors[name][list(ids)]
    file.write_bytes(save(tensors, metadata={"format": "pt"}))
    new_ids = {old: new for new, old in enumerate(ids)}
    controls = {key: new_ids.get(id_) for key, id_ in config.items() if key.endswith("_token_id")}
    return controls | {"vocab_size": len(ids)}
