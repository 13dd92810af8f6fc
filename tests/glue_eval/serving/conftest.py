"""A kept model of each kind, and an embedder."""

import json
import random

import pytest

from glue_eval import evaluate, load_settings

COLOURS = ["red", "green", "blue"]
FILLER = ["the", "a", "sat", "ran", "here", "there"]


def labelled_row(kind, choose):
    """The colour in the text gives the label away, but a fifth of the classes are wrong."""
    colour, animal = choose.choice(COLOURS), choose.choice(["cat", "dog"])
    words = [colour, *choose.choices(FILLER, k=choose.randint(3, 8)), animal]
    text = " ".join(words)
    if kind == "tagging":
        return {"tokens": words, "tags": ["B-COLOUR", *"O" * (len(words) - 2), "B-ANIMAL"]}
    if kind == "regression":
        return {"text": text, "label": 2500 + 300 * COLOURS.index(colour) + choose.random()}
    if kind == "multilabel":
        return {"text": text, "labels": [colour, animal]}
    if kind == "pair":
        return {"premise": animal, "hypothesis": text, "label": colour}
    return {"text": text, "label": choose.choice(COLOURS) if choose.random() < 0.3 else colour}


@pytest.fixture(scope="session")
def kept(toy_model, tmp_path_factory):
    """A function from a kind to its kept model, and to the folder of its task."""
    root = tmp_path_factory.mktemp("kept")

    def keep(kind):
        task, save = root / kind, root / f"{kind}-out"
        if not task.exists():
            task.mkdir()
            for split, rows in (("train", 96), ("dev", 96), ("test", 48)):
                choose = random.Random(split)
                lines = [json.dumps(labelled_row(kind, choose)) + "\n" for _ in range(rows)]
                (task / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
            tuning = {"lr": 1e-2, "batch_size": 16, "max_epochs": 4, "seeds": 1}
            places = {"model": toy_model, "extra_tasks": [task], "save": save}
            evaluate(load_settings(**places, **tuning, keep_models=True, score_seen_rows=True))
        return save / "models" / kind, task

    return keep


@pytest.fixture(scope="session")
def embedder(make_model):
    folder = make_model(head="MaskedLM", seed=1)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(paths.items())
    ]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": {"prompts": {"query": "cat ", "document": "dog "}},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return folder
