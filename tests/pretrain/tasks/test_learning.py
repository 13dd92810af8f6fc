"""Every registered task trains, alone and in any mix; so do users' own."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import kit
from kit import Rig
from pretrain import TokenTask, UserError
from pretrain.tasks import REGISTRY, registered
from pretrain.tasks.base import Outcome
from pretrain.tasks.labelled import LabelledTask
from pretrain.tasks.skewed import area_under_curve

EXAMPLE = Path(__file__).parents[3] / "examples" / "punctuation.py"
ELSEWHERE = ("pretrain.tasks.search", "pretrain.tasks.distil")  # These have tests of their own.
BUILT_IN = [
    name
    for name, task in registered().items()
    if task.__module__.startswith("pretrain.") and not task.__module__.startswith(ELSEWHERE)
]
PAIRED = [name for name in BUILT_IN if registered()[name].rows_per_group == 2]


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    """A few short documents, each in words of its own, whose every sentence tells its place."""
    folder, rng = tmp_path_factory.mktemp("learnable"), random.Random(0)
    documents = [
        [f"{kit.MARKERS[s % 3]}, s{s} {kit.WORDS[d]} d{d} {kit.NAMES[s % 4]} ." for s in range(6)]
        for d in range(4)
    ]
    rows = [
        {"text": f"{word} {rng.choice(kit.NAMES)} s{n % 6}", "label": word}
        for n, word in enumerate(kit.WORDS[:3] * 50)
    ]
    (folder / "labelled.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return kit.TINY | {
        "train_data": kit.write_corpus(folder / "text.txt", documents),
        "tokenizer": kit.save_tokenizer("wordpiece", documents, folder / "tokenizer"),
        "presplit_sentences": True,
        "split": "1",
        "discourse_markers": kit.MARKERS,
        "ir_data": str(folder / "labelled.jsonl"),
        "tgs_rate": 0.2,
        **{
            "batch_size": 24,
            "seq_length": 22,
            "lr": 4e-3,
            "warmup": 0.03,
            "hidden_dropout": 0,
            "attention_dropout": 0,
        },
        **{"family": "modernbert", "num_attention_heads": 4, "always_mlm": False},
    }


@pytest.mark.parametrize("task", [task for task in BUILT_IN if task not in PAIRED])
def test_every_task_learns(learnable, task):
    """Training must take the loss well below that of the best constant answer, which needs
    no input.
    """
    rig = Rig.of(**learnable, modes=task, train_tokens=24 * 22 * 600)
    engine, losses, labels = rig.engine(), [], []
    for number in range(rig.plan.steps):
        step, batches, shares = rig.work(number)
        result = engine.train(step, batches, shares)
        losses.append(result.losses[task] / result.targets[task])
        given = (
            engine.score(step, step.tasks, batches, shares)[0]
            if task == "rtd"
            else batches[0].targets[task]
        )
        labels += given.labels.reshape(result.targets[task], -1)[:, 0].tolist()
        head = engine.model.parts[task].head
        if hasattr(head, "scale"):
            constant = np.var(labels) / head.scale**2
        else:
            odds = np.unique(labels, return_counts=True)[1] / len(labels)
            constant = -(odds * np.log(odds)).sum()
        if number > 10 and np.mean(losses[-10:]) < 0.8 * constant:
            break
    assert np.mean(losses[-10:]) < 0.8 * constant


@pytest.mark.parametrize("task", PAIRED)
def test_pair_tasks_tell_a_partner_from_other_passages(learnable, task):
    """A falling loss proves nothing here: making all vectors alike lowers one that has no
    negatives.
    """
    rig = Rig.of(**learnable, modes=task, train_tokens=24 * 22 * 60)
    engine = rig.engine()
    for number in range(rig.plan.steps):
        engine.train(*rig.work(number))
    step, batches, shares = rig.work(0)
    (found,) = engine.score(step, step.tasks, batches, shares)
    score = rig.plan.tasks[task].score(Outcome(0.0, found.predictions, found.labels, None))
    assert score.value > score.baseline + 0.15


def test_fs_loss_against_a_plain_computation_on_any_micro_batches(tiny):
    values = tiny | {
        "modes": "fs",
        "always_mlm": False,
        "fs_group": 4,
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    rig = Rig.of(**values)
    model, (batch,) = rig.engine().model, rig.work(0)[1]
    outputs = model.encoder(
        *map(torch.tensor, (batch.ids, batch.types, batch.positions, batch.owners)),
        torch.arange(8 * 48),
    ).view(8, 48, -1)
    head, firsts = model.parts["fs"].head, [row[0] for row in rig.rows(1)]
    tokens = [
        head.token(outputs[row, np.flatnonzero(first.text)]) for row, first in enumerate(firsts)
    ]
    loss = 0
    for row in range(8):
        cosines = [
            F.cosine_similarity(head.projection(outputs[row, :1]), each).mean()
            for each in tokens[1 - row % 2 :: 2]
        ]
        loss -= (torch.stack(cosines) / 0.1).log_softmax(0)[row // 2] / 2
    split = Rig.of(**values, micro_batch_size=2)
    assert split.engine().gradients(*split.work(0)).losses["fs"] == pytest.approx(
        loss.item(), rel=1e-5
    )


@pytest.mark.parametrize("classes", [2, 5])
def test_the_area_under_the_curve_is_scikit_learns(classes):
    rng = np.random.default_rng(0)
    labels = rng.geometric(0.7, 500).clip(max=classes) - 1
    odds = rng.integers(1, 4, (500, classes)) + np.eye(classes)[labels]  # with ties
    odds /= odds.sum(1, keepdims=True)
    expected = roc_auc_score(
        labels, odds[:, 1] if classes == 2 else odds, multi_class="ovr", average="weighted"
    )
    assert area_under_curve(odds, labels.astype(np.float32)) == pytest.approx(expected)
    assert area_under_curve(np.ones_like(odds), labels) == 0.5


def test_tc_has_no_target_at_a_masked_position(tiny):
    (batch,) = Rig.of(**tiny, modes="tc").work(0)[1]
    tc, mlm = (set(batch.targets[name].reads.ravel()) for name in ("tc", "mlm"))
    assert mlm and not tc & mlm and len(tc | mlm) == np.count_nonzero(batch.ids >= 4)


def test_the_registry_holds_the_tasks_of_both_papers():
    assert sorted(BUILT_IN) == sorted({*kit.CORPUS_TASKS, "ir", "rtd"}) and issubclass(
        registered()["ir"], LabelledTask
    )


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [("sum", 7), ("alternating", 17), pytest.param("continual", 306, marks=pytest.mark.slow)],
)
def test_all_corpus_tasks_train_together(tiny, tmp_path, schedule, steps):
    values = tiny | {
        "discourse_markers": kit.MARKERS,
        "task_embeddings": True,
        "batch_size": 4,
        "eval_rows": 4,
        "num_layers": 1,
    }
    run = kit.train(
        tmp_path, **values, modes=kit.CORPUS_TASKS, schedule=schedule, train_tokens=steps * 4 * 48
    )
    lines = kit.metrics(run, "train")
    assert {task for line in lines for task in line["loss"]} == set(kit.CORPUS_TASKS)
    assert not any(line["skipped"] for line in lines)
    assert set(kit.metrics(run, "valid")[-1]["metrics"]) == set(kit.CORPUS_TASKS)


def test_a_users_task_is_labelled_trained_in_workers_and_remembered(tiny, tmp_path, command):
    values = tiny | {"task_modules": str(EXAMPLE), "modes": "punct", "always_mlm": False}
    rig = Rig.of(**values, punct_marks=",")
    for example in rig.examples(3):
        pieces = [rig.data.tokenizer.piece(token) for token in example.ids]
        assert example.column("punct")[1:-2].tolist() == [piece == "," for piece in pieces[2:-1]]
    config = kit.write_config(
        tmp_path / "a.yaml", **values, train_tokens=3 * kit.STEP, save=tmp_path / "run"
    )
    assert command("--config", config, "--punct-marks", ".", "--num-workers", 1)[0] == 0
    assert "tasks.safetensors:punct.head.layers.1.weight" in kit.tensors(tmp_path / "run")
    status, _, err = command("--config", config)
    assert status == 2 and "punct_marks was ., now" in err


def test_faults_in_a_users_task_are_named(tiny, monkeypatch):
    for name in ("mask", "ignoring"):  # so that they are unregistered afterwards
        monkeypatch.setitem(REGISTRY, name, None)
        del REGISTRY[name]

    class Ignoring(TokenTask):
        name, classes = "ignoring", 2

        def label(self, segment, example):
            return [-100] * len(segment)

    with pytest.raises(UserError, match=r"ignoring gave the label -100.*NaN"):
        Rig.of(**tiny, modes="ignoring").work(0)

    class Mask(TokenTask):
        name = "mask"

        class Options(TokenTask.Options):
            rate: float = 0.5

    with pytest.raises(UserError, match="mask_rate, which is a setting"):
        Rig.of(**tiny)


def test_cap_refuses_text_without_capitals(tiny, documents, tmp_path):
    lower = kit.write_corpus(
        tmp_path / "a.txt", [[sentence.lower() for sentence in one] for one in documents]
    )
    with pytest.raises(UserError, match="cap needs capital"):
        Rig.of(**tiny | {"train_data": lower}, modes="cap")


def test_labelled_files_mix_into_stages_under_their_own_names(tiny, tmp_path):
    rows = [
        "premise\thypothesis\tlabel",
        *(f"d{n} cat\ts{n % 2} dog\t{['yes', 'no'][n % 2]}" for n in range(40)),
    ]
    (file := tmp_path / "nli.tsv").write_text("\n".join(rows))
    values = tiny | {
        "labelled_tasks": {"nli": str(file)},
        "stages": [{"tasks": {"nli+cap": 800, "so": 400}}],
    }
    run = kit.train(tmp_path / "run", **values)
    assert kit.metrics(run, "valid")[-1]["metrics"]["nli"]["metric"] == "accuracy"
    file.write_text("\n".join(rows[:-1]))
    with pytest.raises(UserError, match="the data of nli"):
        kit.train(run, **values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"modes": "ir"}, "ir_data"),
        (
            {"modes": "discourse", "discourse_markers": "cat,dog"},
            "discourse needs sentences that open with",
        ),
        ({"task_modules": "absent.py"}, "no file 'absent.py'"),
        ({"labelled_tasks": {"so": "a.tsv"}}, "'so' is taken"),
    ],
)
def test_a_task_that_cannot_be_served_is_refused(tiny, values, message):
    with pytest.raises(UserError, match=message):
        Rig.of(**tiny | values)
