"""Users' tasks with heads, losses, metrics and device steps of their own."""

import copy
import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kit
import pretrain
from kit import Rig
from pretrain import MaskingTask, Score, Targets
from pretrain.tasks import REGISTRY

CELL = '''\
import numpy as np
from torch import nn

import pretrain


class Median(nn.Linear):
    def forward(self, outputs, labels):
        guesses = super().forward(outputs[:, 0])[:, 0].float()
        return (guesses - labels).abs().sum(), guesses


class Depth(pretrain.TokenTask):
    """How far into its document is the token, from 0 to 1?"""

    name = "depth"

    def label(self, segment, example):
        return np.arange(segment.start, segment.stop) / len(segment.document.tokens)

    def head(self, encoder):
        return Median(encoder.width, 1)

    def score(self, outcome):
        constant = np.abs(outcome.labels - np.median(outcome.labels)).mean()
        return pretrain.Score("mae", outcome.loss, constant, lower_is_better=True)
'''
NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0}


@pytest.fixture(autouse=True)
def unregister():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


def run_cell(source, module="notebook"):
    exec(source, {"__name__": module})


def test_the_documented_cell_is_short_and_can_be_run_again(tiny, tmp_path):
    assert len(CELL.splitlines()) < 30
    run_cell(CELL)
    run_cell(CELL.replace("mae", "second"))
    run = kit.train(tmp_path, **tiny | {"lr": 1e-2}, modes="depth", train_tokens=20 * kit.STEP)
    first, last = (line["metrics"]["depth"] for line in kit.metrics(run, "valid"))
    assert last["metric"] == "second" and last["value"] < 0.7 * first["value"]


def test_built_in_names_and_those_of_other_modules_stay_taken():
    with pytest.raises(pretrain.UserError, match="'sop' is taken by SentenceOrder"):
        run_cell(CELL.replace('"depth"', '"sop"'))
    run_cell(CELL)
    with pytest.raises(pretrain.UserError, match="'depth' is taken by Depth"):
        run_cell(CELL, module="another")


@pytest.mark.slow
def test_the_cell_trains_in_data_workers_on_two_ranks_as_on_one(tiny, tmp_path):
    values = tiny | NO_DROPOUT | {"modes": "depth", "train_tokens": 4 * kit.STEP, "adam_eps": 1e-3}
    launch = "import json, sys\npretrain.train(pretrain.load_settings(**json.loads(sys.argv[1])))"
    (script := tmp_path / "notebook.py").write_text(CELL + CELL + launch)
    there = values | {"save": str(tmp_path / "two"), "num_workers": 1}
    kit.run([*kit.torchrun(2), script, json.dumps(there)], tmp_path / "log")
    run_cell(CELL)
    one, two = kit.tensors(kit.train(tmp_path / "one", **values)), kit.tensors(tmp_path / "two")
    assert one["optimizer.safetensors:task:depth.head.weight/step"] == 4
    torch.testing.assert_close(one, two)


class Distiller(nn.Module):
    """A frozen teacher gives the labels, and a trained guesser has a loss of its own and
    fills the masks.
    """

    def __init__(self, encoder):
        super().__init__()
        size = encoder.model.config.vocab_size
        self.teacher = nn.Sequential(nn.Embedding(size, 4), nn.Dropout(0.5)).requires_grad_(False)
        self.guesser, self.student = nn.Embedding(size, size), nn.Linear(encoder.width, 4)
        self.borrowed = encoder.model.get_input_embeddings()
        self.register_buffer("steps", torch.zeros(()))

    def before(self, inputs):
        at, original = inputs.reads[:, 0], inputs.labels[:, 0]
        logits = self.guesser(inputs.ids.flatten()[at - 1])
        inputs.ids = inputs.ids.flatten().index_copy(0, at, logits.argmax(1)).view_as(inputs.ids)
        inputs.labels = self.teacher(original)
        even = original % 2 == 0
        return {"guess": F.cross_entropy(logits[even], original[even], reduction="sum")}

    def forward(self, outputs, labels):
        guesses = self.student(outputs[:, 0])
        return F.mse_loss(guesses, labels, reduction="sum"), guesses

    def after_step(self):
        self.steps += 1


@pytest.fixture
def imitate(tiny):
    class Imitate(MaskingTask):
        name, weight = "imitate", 3.0

        def targets(self, rows):
            found = super().targets(rows)
            return Targets(
                found.reads, found.labels, {"guess": np.count_nonzero(found.labels % 2 == 0)}
            )

        def head(self, encoder):
            return Distiller(encoder)

        def score(self, outcome):
            return Score(
                "mse",
                ((outcome.predictions - outcome.labels) ** 2).mean(),
                outcome.labels.var(),
                True,
            )

    return tiny | NO_DROPOUT | {"modes": "imitate", "always_mlm": False, "clip_grad": 0}


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_a_device_step_alters_the_input_and_each_loss_is_divided_by_its_own_count(
    imitate, micro_batch_size
):
    (whole,) = Rig.of(**imitate).work(0)[1]
    rig = Rig.of(**imitate, micro_batch_size=micro_batch_size, loss_weights={"imitate": 2})
    engine = rig.engine()
    head, encoder = (
        copy.deepcopy(engine.model.parts["imitate"].head).eval(),
        rig.engine().model.encoder,
    )
    result = engine.gradients(*rig.work(0))

    at, original = (
        whole.reads[whole.targets["imitate"].reads[:, 0]],
        torch.tensor(whole.targets["imitate"].labels[:, 0]),
    )
    ids, even = torch.tensor(whole.ids), original % 2 == 0
    logits = head.guesser(ids.flatten()[at - 1])
    ids.view(-1)[at] = logits.argmax(1)
    outputs = encoder(ids, *map(torch.tensor, (whole.types, whole.positions, whole.owners, at)))
    own = ((head.student(outputs) - head.teacher(original)) ** 2).sum(1).mean()
    (2 * (3 * own + F.cross_entropy(logits[even], original[even]))).backward()

    assert result.targets == {
        "imitate": len(at),
        "imitate.guess": even.sum(),
    } and 0 < even.sum() < len(at)
    assert result.losses["imitate"] / len(at) == pytest.approx(own.item(), rel=1e-5)
    ours = engine.model.parts["imitate"].head
    for part in ("guesser", "student"):
        torch.testing.assert_close(getattr(ours, part).weight.grad, getattr(head, part).weight.grad)
    torch.testing.assert_close(
        ours.borrowed.weight.grad, encoder.model.get_input_embeddings().weight.grad
    )


def test_frozen_and_borrowed_modules_are_not_saved_and_the_run_resumes(imitate, tmp_path):
    values = imitate | {
        "modes": "imitate+rg",
        "micro_batch_size": 4,
        "train_tokens": 4 * kit.STEP,
        "save_iters": 2,
    }
    stored = kit.tensors(run := kit.train(tmp_path / "a", **values))
    parts = {re.search(r"imitate\.head\.(\w+)", name)[1] for name in stored if "imitate" in name}
    assert (
        parts == {"guesser", "student", "steps"}
        and stored["tasks.safetensors:imitate.head.steps"] == 4
    )
    assert set(kit.metrics(run, "train")[-1]["loss"]) == {"imitate", "imitate.guess", "rg"}
    kit.assert_same_run(kit.train(tmp_path / "b", **values, load=str(kit.checkpoints(run)[0])), run)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".abs().sum()", ".abs()", "its summed loss"),
        (".sum(), guesses", ".sum()", "two tensors"),
        ("Median(encoder.width, 1)", "Median", "should return a torch module"),
        (
            "(nn.Linear):",
            "(nn.Linear):\n    def before(self, inputs): return {'x': self.bias.sum()}",
            "needs a count",
        ),
    ],
)
def test_faults_in_a_head_are_named(tiny, old, new, message):
    run_cell(CELL.replace(old, new))
    rig = Rig.of(**tiny, modes="depth")
    with pytest.raises(pretrain.UserError, match=message):
        rig.engine().train(*rig.work(0))


@pytest.mark.parametrize("keeps", [False, True])
def test_a_sentence_task_keeps_the_junction_on_request(tiny, keeps):
    class Sandwich(pretrain.SentenceTask):
        name, classes, keeps_junction = "sandwich", 2, keeps

        def arrange(self, segments, sampler):
            other, label = sampler.unrelated(segments[1]), sampler.choose(2)
            return other and ([segments[0], other] if label else segments, label)

    rig = Rig.of(**tiny, modes="sandwich")
    stop, examples = rig.data.tokenizer.vocab()["."], rig.examples(5)
    assert all(sum(map(len, row)) <= tiny["seq_length"] for row in rig.rows(5))
    assert all(example.segments[0].tokens[-1] == stop for example in examples) == keeps
    in_order = [example.segments for example in examples if example.column("sandwich")[0] == 0]
    assert len(in_order) > 10 and all(a.stop == b.start for a, b in in_order) == keeps


def test_an_arrangement_longer_than_its_room_is_named(tiny):
    class Twice(pretrain.SentenceTask):
        name, classes = "twice", 2

        def arrange(self, segments, sampler):
            return segments * 2, 0

    with pytest.raises(pretrain.UserError, match=r"twice arranged \d+ tokens where 48 fit"):
        Rig.of(**tiny, modes="twice")
