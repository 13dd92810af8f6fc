"""A new kind of task, added in this one file, and every kind on a pretend GPU."""

import json

import numpy as np
import pytest
import torch
import transformers

from backbones.kinds import KINDS, Kind, read_kind
from backbones.kinds.base import where_finite
from data_utils.labelled.splits import Split, TaskData
from data_utils.support.errors import UserError
from glue_eval.finetuning import worker


class Counting(Kind):
    """How often a line says "red", by Poisson regression. A file is lines of text, and no more."""

    name = "counting"
    reported = ("exact",)

    @classmethod
    def read(cls, name, paths, options, trains):
        splits = {}
        for role, path in paths.items():
            lines = path.read_text("utf-8").splitlines()
            counts = [line.count("red") for line in lines]
            splits[role] = Split([path], [(line,) for line in lines], counts)
        return TaskData.of_user(cls.new_task(name, None), splits)

    def loss(self, logits, targets):
        return (logits[:, 0].exp() - targets * logits[:, 0]).sum()

    def calibrate(self, outputs, labels):
        return Counting(self.task, {"most": max(labels)})

    def decode(self, outputs, texts):
        counts = np.exp(outputs[:, 0]).round().clip(max=self.fitted.get("most", np.inf))
        return where_finite(outputs, counts.tolist())

    def row_stats(self, gold, answers):
        return np.array([(1, label == answer) for label, answer in zip(gold, answers, strict=True)])

    def metrics(self, sums):
        return {"exact": sums[..., 1] / sums[..., 0]}


def test_a_new_kind_gets_scores_an_interval_predictions_and_a_kept_model(
    score, make_model, tmp_path
):
    random = np.random.default_rng(0)
    for role, rows in (("train", 160), ("dev", 40), ("test", 40)):
        lines = []
        for row in range(rows):
            others = random.choice(["cat", "dog", "sat", "ran", "the", "here"], 8 - row % 2 * 3)
            lines.append(" ".join(["red"] * (row % 2 * 3) + list(others)))
        (tmp_path / f"{role}.txt").write_text("\n".join(lines), "utf-8")
    results = score(
        tasks=[],
        extra_tasks={"reds": {"folder": tmp_path, "kind": "counting"}},
        baseline=make_model(seed=1),
        seeds=[1, 2],
        keep_models=True,
    )
    entry = results["extra_tasks"]["reds"]["test"]
    assert (entry["kind"], entry["metrics"]) == ("counting", {"exact": 1})
    assert entry["gain"]["low"] <= entry["gain"]["mean"] <= entry["gain"]["high"]
    predictions = (tmp_path / "out/predictions/reds-test.tsv").read_text("utf-8").splitlines()
    assert predictions[1:3] == ["0\t0.0\t0", "1\t3.0\t3"]

    kept = tmp_path / "out/models/reds"
    kind, max_length = read_kind(kept)
    assert (type(kind), kind.fitted, max_length) == (Counting, {"most": 3}, 24)
    stock = transformers.pipeline("text-classification", str(kept), function_to_apply="none")
    [output] = stock("red red red cat dog sat ran the")
    assert kind.decode(np.array([[output["score"]]]), []) == [3]

    own = {"reds": {"folder": tmp_path, "kind": "counting"}}
    [seed] = score(tasks=[], extra_tasks=own, lr=1e30, max_epochs=1)["extra_tasks"]["reds"]["seeds"]
    assert (seed["diverged"], seed["score"]) == (True, None)


def test_an_unknown_kind_is_named(score, tmp_path):
    with pytest.raises(UserError, match="Did you mean 'tagging'"):
        score(extra_tasks={"mine": {"folder": tmp_path, "kind": "taging"}})


def test_a_t4_fine_tunes_in_fp16_and_skips_a_step_that_overflows(t4, score, monkeypatch, tmp_path):
    finetune, gradients = worker.finetune, []

    def overflow_once(gradient):
        gradients.append(gradient.abs().max().cpu())
        return gradient * (torch.inf if len(gradients) == 2 else 1)

    def watched(model, *arguments, **options):
        model.classifier.weight.register_hook(overflow_once)
        return finetune(model, *arguments, **options)

    monkeypatch.setattr(worker, "finetune", watched)
    score(device="cuda", max_epochs=8)
    [seed] = json.loads((tmp_path / "out/results.json").read_bytes())["tasks"]["rte"]["seeds"]
    assert (seed["precision"], seed["diverged"], seed["score"]) == ("fp16", False, 1)
    assert gradients[0] > 100  # The loss is scaled.


def test_a_macs_lack_of_memory_names_the_mend(score, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")

    monkeypatch.setattr(worker, "finetune", fail)
    with pytest.raises(UserError, match="micro-batch-size"):
        score()


@pytest.mark.parametrize("name", ["classification", "multilabel"])
def test_macro_f1_is_over_the_true_classes_whatever_classes_a_model_has(name):
    from sklearn.metrics import f1_score

    gold, answers = [0, 0, 1, 1, 2, 2], list("adbbca")
    wanted = f1_score(list("aabbcc"), answers, labels=list("abc"), average="macro")
    if name == "multilabel":
        gold, answers = [[label] for label in gold], [[answer] for answer in answers]
    for classes in ("abc", "abcd", "abcde"):
        kind = KINDS[name](KINDS[name].new_task("own", classes))
        assert kind.measure(gold, answers)["macro_f1"] == pytest.approx(wanted)


def test_a_finished_model_may_lack_a_class_but_not_spell_most_of_them_differently():
    classes = [f"queue{number:02}" for number in range(30)]
    kind = KINDS["classification"](KINDS["classification"].new_task("own", classes))
    older = kind.for_finished_model([*classes[:0:-1], "retired"])
    assert older.missing_classes == ["queue00"]
    answers = older.decode(np.eye(30)[[28, 28]], [])
    assert older.measure([0, 1], answers)["accuracy"] == 0.5
    with pytest.raises(UserError, match=r"queue19 and 10 more\. .*--model-labels"):
        kind.for_finished_model([f"LABEL_{number}" for number in range(30)])
