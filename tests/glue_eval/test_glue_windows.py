"""Texts that are longer than the model's positions."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from backbones.encoding import excerpts
from backbones.encoding.rows import Tokenization, encode_texts
from backbones.kinds import KINDS, kind_of
from glue_eval.config import Training
from glue_eval.finetuning.loop import finetune, predict
from glue_eval.finetuning.models import ModelUnderTest

FILLER = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]


@pytest.mark.parametrize("width", [8, 9, 32])
def test_every_token_is_in_a_window_and_a_short_partner_is_in_each(width):
    words = [f"w{number}" for number in range(400)]
    specials = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    vocab = {word: number for number, word in enumerate(words + specials)}
    tokenization = Tokenization(transformers.BertTokenizer(vocab=vocab), width, width, True, True)
    sizes = [(first, second) for first in (1, 2, 14, 15, 200) for second in (1, 5, 29, 30, 199)]
    pairs = [(" ".join(words[:a]), " ".join(words[200 : 200 + b])) for a, b in sizes]
    examples = encode_texts(pairs, tokenization)
    assert (len(examples), examples.cut_share) == (len(pairs), 0)
    for row, (first, second) in enumerate(sizes):
        batch = examples.batch(np.array([row]))
        ids, is_second = batch["input_ids"], batch["token_type_ids"] == 1
        assert set(ids[:, 0]) == {vocab["[CLS]"]}
        assert ((ids == vocab["[SEP]"]).sum(1) == 2).all()
        assert set(ids[(ids < 400) & ~is_second]) == set(range(first))
        assert set(ids[(ids < 400) & is_second]) == set(range(200, 200 + second))
        assert first > 2 or (ids[:, 1] == 0).all()


@pytest.mark.parametrize("name", ["classification", "regression"])
def test_windows_give_one_result_however_many_are_read_at_once(toy_model, name):
    kind = kind_of(KINDS[name].new_task("toy", "ab" if name == "classification" else None))
    candidate = ModelUnderTest(toy_model)
    texts = [("cat " * 100 + "red",), ("dog sat",), ("ran " * 40,)]
    examples = kind.encode(texts, candidate.tokenization)
    outputs = []
    for size in (None, 2):
        torch.manual_seed(0)
        model = candidate.for_task(kind, dropout=0.0)
        settings = Training(max_epochs=2, micro_batch_size=size, warmup=0)
        options = {"lr": 1e-2, "batch_size": 3, "seed": 0, "validate": None}
        finetune(model, kind, examples, [1, 0, 1], settings, **options)
        outputs.append(predict(model, examples, settings))
    np.testing.assert_allclose(*outputs, atol=1e-4)
    alone = predict(model, kind.encode(texts[1:2], candidate.tokenization), settings)
    np.testing.assert_allclose(outputs[1][1:2], alone, atol=1e-5)


@pytest.mark.parametrize("name", ["classification", "multilabel", "regression"])
def test_excerpts_hold_the_word_that_tells_the_label(toy_model, name):
    dice = random.Random(0)
    cues = ["red", "blue"] * 20
    texts = [
        (" ".join([*dice.choices(FILLER, k=7 * row), cue, *dice.choices(FILLER, k=100)]),)
        for row, cue in enumerate(cues)
    ]
    labels = [[row % 2] if name == "multilabel" else row % 2 for row in range(len(cues))]
    kind = kind_of(KINDS[name].new_task("toy", None if name == "regression" else "ab"))
    tokenization = ModelUnderTest(toy_model).tokenization
    short, sources = excerpts.cut(kind.encode(texts, tokenization), kind.targets(labels), seed=0)
    assert set(sources) == set(range(len(texts)))
    for row, source in enumerate(sources):
        telling, _ = short.batch(np.array([row]))["input_ids"]
        assert cues[source] in tokenization.tokenizer.convert_ids_to_tokens(telling)


@pytest.mark.slow
def test_a_label_after_token_2000_is_learnt(t4, score, tmp_path):
    dice = random.Random(0)
    with (tmp_path / "long.jsonl").open("w") as file:
        for cue in ["red", "blue"] * 30:
            words = [*dice.choices(FILLER, k=dice.randint(2000, 2100)), cue, "the", "cat"]
            print(json.dumps({"text": " ".join(words), "label": cue}), file=file)
    task = {"tasks": [], "extra_tasks": [tmp_path / "long.jsonl"], "keep_models": True}
    whole = score(**task, max_seq_length="auto", max_epochs=1, device="cuda", precision="fp32")
    entry = whole["extra_tasks"]["long"]["test"]
    assert entry["score"] > 0.9
    assert entry["cut"] == 0
    assert json.loads((tmp_path / "out/models/long/task.json").read_bytes())["windows"]
    cut = score(**task, max_seq_length=32, max_epochs=1)["extra_tasks"]["long"]["test"]
    assert cut["cut"] == 1
