"""`--labels` with tagging, multi-label, regression and pairs, on a toy encoder."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import pearsonr, spearmanr

import pretrain
from backbones import sentence
from backbones.folders import write_files
from glue_eval.finetuning.worker import Worker

CUES = ["red", "green", "blue"]
FILLER = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]
STEMS = [first + last for first in "bdfgklmnpt" for last in "aeiou"]
DRUGS, PLACES = ([stem + ending for stem in STEMS] for ending in ("mycin", "ville"))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CUES, *FILLER, *DRUGS, *PLACES]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(folder)
    return folder


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def train(save, labels, init, **values):
    values = {"labels": str(labels), "init": str(init), "save": str(save), "lr": 5e-3} | values
    pretrain.train(pretrain.load_settings("classify.yaml", **values))
    return json.loads((save / "verdict.json").read_bytes())


def text_with(cues, rng):
    words = [*cues, *rng.choices(FILLER, k=6)]
    return " ".join(rng.sample(words, len(words)))


def tagged(count, seed, names=10):
    """Sentences that name a drug or a place, from among the first so many of each."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        words = text_with([rng.choice(DRUGS[:names] + PLACES[:names])], rng).split()
        tags = ["B-DRUG" if w in DRUGS else "B-PLACE" if w in PLACES else "O" for w in words]
        rows.append({"tokens": words, "tags": tags})
    return rows


@pytest.fixture(scope="module")
def tagging(encoder, tmp_path_factory):
    """A task whose labels have a fifth of the names, and whose unlabelled rows have them all."""
    folder = tmp_path_factory.mktemp("tagging")
    unlabelled = [{"tokens": row["tokens"]} for row in tagged(2400, 1, names=50)]
    write(folder / "names/train.jsonl", tagged(80, 0) + unlabelled[:1200])
    write(folder / "names/test.jsonl", tagged(100, 2, names=50))
    texts = [{"text": " ".join(row["tokens"])} for row in unlabelled[1200:]]
    values = {"labels": folder / "names", "init": encoder}
    values["train_data"] = write(folder / "more.jsonl", texts)
    return values, folder / "run", train(folder / "run", **values)


def test_a_tagger_learns_names_that_only_the_unlabelled_text_has(tagging, tmp_path):
    values, run, verdict = tagging
    alone = train(tmp_path / "alone", **values, unlabelled_tokens=0)
    assert verdict["score"] > alone["score"] + 0.1
    assert verdict["measured_on"] == "model" and verdict["rows"] == 100
    assert verdict["references"].keys() == {"majority", "dictionary", "frozen"}
    [count] = re.findall(r"self-trained on ([\d,]+)", " ".join(verdict["notes"]))
    assert int(count.replace(",", "")) > 1200  # Both the rows with no tags and train_data count.
    assert any("unlabelled text was not used" in note for note in alone["notes"])
    assert "self-trained" in (run / "report.html").read_text("utf-8")

    # The stated score is that of the shipped model, as a stock library runs it.
    stock = transformers.pipeline("token-classification", run / "model")
    right = found = 0
    for row in tagged(100, 2, names=50):
        tags = [
            row["tags"][tag["index"] - 1] == tag["entity"] for tag in stock(" ".join(row["tokens"]))
        ]
        right, found = right + sum(tags), found + len(tags)
    assert verdict["score"] == pytest.approx(2 * right / (found + 100))


@pytest.mark.slow
def test_an_interrupted_run_repeats_only_its_last_stage(tagging, tmp_path, monkeypatch):
    values, run, _ = tagging
    started, original = [], Worker.train

    def train_or_die(self, trial, draft, *rest):
        started.append(draft.name)
        progress = original(self, trial, draft, *rest)
        if len(started) == 2:
            raise KeyboardInterrupt
        return progress

    monkeypatch.setattr(Worker, "train", train_or_die)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **values)
    pretrain.train(pretrain.load_settings(tmp_path / "config.yaml"))
    assert started == ["labels", "self-training", "self-training", "all-labels"]
    for name in ("model/model.safetensors", "model/task.json", "verdict.json"):
        assert (tmp_path / name).read_bytes() == (run / name).read_bytes()


def hours(count, seed):
    rng = random.Random(seed)
    cues = [rng.choice(CUES) for _ in range(count)]
    return [
        {"text": text_with([cue], rng), "label": 5000 + 1000 * CUES.index(cue) + rng.gauss(0, 99)}
        for cue in cues
    ]


def test_every_label_trains_and_the_score_is_of_a_model_that_had_not_seen_its_rows(
    encoder, tmp_path, monkeypatch, command
):
    trained, original = {}, Worker.train

    def spy(self, trial, draft, *rest):
        trained[draft.name] = {text for (text,) in trial.data.train.texts}
        return original(self, trial, draft, *rest)

    monkeypatch.setattr(Worker, "train", spy)
    rows, run = hours(150, 0), tmp_path / "run"
    file = write(tmp_path / "hours.jsonl", [*rows, {"text": "the cat", "label": None}])
    status, printed, _ = command("--labels", file, "--init", encoder, "--save", run, "--lr", 3e-3)
    assert status == 0 and "unlabelled text was not used" in " ".join(printed.split())
    assert trained["all-labels"] == {row["text"] for row in rows}

    verdict = json.loads((run / "verdict.json").read_bytes())
    unseen = [row for row in rows if row["text"] not in trained[verdict["measured_on"]]]
    texts, gold = ([row[key] for row in unseen] for key in ("text", "label"))
    scored, shipped = (
        [answer["prediction"] for answer in pretrain.load_predictor(model)(texts)]
        for model in (run / "fine-tuning/labels", run)
    )
    correlation = (pearsonr(scored, gold)[0] + spearmanr(scored, gold)[0]) / 2
    assert verdict["rows"] == len(unseen) and verdict["score"] == pytest.approx(correlation)
    assert verdict["low"] < verdict["score"] <= verdict["high"]
    assert verdict["references"]["tfidf"] > 0.5 and "frozen" in verdict["references"]
    assert np.abs(np.subtract(shipped, gold)).mean() < 250  # The last stage kept the scale.


@pytest.mark.slow
def test_an_embedder_learns_several_labels_a_row(encoder, tmp_path):
    def rows(count, seed, cues):
        rng = random.Random(seed)
        chosen = [rng.sample(cues, rng.randint(1, 2)) for _ in range(count)]
        return [{"text": text_with(own * 3, rng), "labels": own} for own in chosen]

    write(tmp_path / "hues/train.jsonl", rows(120, 0, CUES))
    write(tmp_path / "hues/test.jsonl", test := rows(60, 2, CUES))
    embedder = shutil.copytree(encoder, tmp_path / "embedder")
    write_files(embedder, sentence.as_embedder({}, 32, 24))
    verdict = train(tmp_path / "run", tmp_path / "hues", embedder)
    assert min(verdict["score"], *map(verdict["references"].get, ("frozen", "tfidf"))) > 0.85

    answers = pretrain.load_predictor(tmp_path / "run")([row["text"] for row in test])
    right = [
        {*ours["prediction"]} == {*row["labels"]} for ours, row in zip(answers, test, strict=True)
    ]
    assert np.mean(right) > 0.7


def test_on_a_test_file_the_model_and_the_references_have_the_dev_labels_too(encoder, tmp_path):
    rng = random.Random(0)
    # Only the dev file shows which class each of the test file's words stands for.
    for role, words in (("train", CUES), ("dev", PLACES[:3]), ("test", PLACES[:3])):
        pairs = [
            {"sentence1": text_with([], rng), "sentence2": text_with([word] * 6, rng), "label": cue}
            for word, cue in list(zip(words, CUES, strict=True)) * 20
        ]
        write(tmp_path / f"pairs/{role}.jsonl", pairs)
    verdict = train(tmp_path / "run", tmp_path / "pairs", encoder)
    assert verdict["metric"] == "accuracy" and verdict["measured_on"] == "model"
    assert min(verdict["score"], *map(verdict["references"].get, ("frozen", "tfidf"))) > 0.9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 1e-3}, "different run: lr changed"),
        ({"train_data": []}, "different run: the unlabelled text changed"),
        ({"freeze_layers": 1}, "freeze_layers does not apply"),
    ],
)
def test_a_changed_run_is_refused_and_kept(tagging, change, message):
    values, run, verdict = tagging
    with pytest.raises(pretrain.UserError, match=message):
        train(run, **values | change)
    assert json.loads((run / "verdict.json").read_bytes()) == verdict


def test_a_folder_with_another_model_is_refused(tagging, encoder, tmp_path):
    shutil.copytree(encoder, tmp_path / "model")
    with pytest.raises(pretrain.UserError, match="Give a new save folder"):
        train(tmp_path, **tagging[0])
    assert not (tmp_path / "fine-tuning").exists()


@pytest.mark.slow
def test_it_runs_on_a_gpu(encoder, tmp_path, any_gpu):
    embedder = shutil.copytree(encoder, tmp_path / "embedder")
    write_files(embedder, sentence.as_embedder({}, 32, 24))
    rng = random.Random(0)
    rows = [{"text": text_with([cue] * 4, rng), "labels": [cue, "any"]} for cue in CUES * 20]
    file = write(tmp_path / "hues.jsonl", rows)
    assert train(tmp_path / "run", file, embedder, device="cuda")["score"] > 0.8
