"""A new kind of task, added in this one file, and every kind on a pretend GPU."""

import json

import numpy as np
import pytest
import torch
import transformers

from data_utils.support.errors import UserError
from glue_eval.finetuning import worker
from glue_eval.kinds import Kind, read_kind
from glue_eval.kinds.base import where_finite
from glue_eval.splits import Split, TaskData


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
