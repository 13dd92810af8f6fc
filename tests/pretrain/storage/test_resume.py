"""Checkpoints and resumes within one process: exactness, damage, refusals and appended stages."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

import kit
import pretrain
from kit import STEP, Rig
from pretrain import UserError
from pretrain.storage import checkpoint
from pretrain.training import saving
from pretrain.training.stopping import TIME_LIMIT, Stopper
from pretrain.training.validation import Validator

STAGES = [
    {"tasks": {"so": 4 * STEP}},
    {"tasks": {"so": 2 * STEP, "rg+tf_idf": 4 * STEP}, "masking": "span"},
]


@pytest.fixture(scope="module")
def values(tiny, documents, tmp_path_factory):
    """Ten steps with dropout over so little text that they make more than one pass."""
    text = kit.write_corpus(
        tmp_path_factory.mktemp("short") / "short.txt", [one[:8] for one in documents[:30]]
    )
    logging = {
        "log_interval": 3 * STEP,
        "save_iters": 1,
        "keep_checkpoints": 99,
        "task_embeddings": True,
    }
    return tiny | logging | {"train_data": text, "stages": STAGES}


@pytest.fixture(scope="module")
def unbroken(values, tmp_path_factory):
    return kit.train(tmp_path_factory.mktemp("unbroken"), **values)


@pytest.fixture
def crashed(unbroken, tmp_path):
    """The run as a kill would leave it: checkpoints up to a step, and a log that goes further."""

    def copy(step):
        run = shutil.copytree(unbroken, tmp_path / "run")
        for path in [*kit.checkpoints(run)[step:], run / "model"]:
            shutil.rmtree(path)
        return run

    return copy


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "step",
    [0, 2, 4, 9, 10],
    ids=["no checkpoint", "head untrained", "stage end", "second pass", "no export"],
)
def test_a_resume_equals_the_unbroken_run_bit_for_bit(values, unbroken, crashed, step):
    (corpus,) = Rig.of(**values).data.batcher.corpora.values()
    assert corpus.window_count(48) < 9 * 8
    run = kit.train(crashed(step), **values)
    kit.assert_same_run(run, unbroken)
    assert (run / "model/model.safetensors").read_bytes() == (
        unbroken / "model/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize(
    "checks", [1, 10, 12], ids=["first validation", "stage end", "its validation"]
)
def test_a_stop_during_validation_loses_and_doubles_nothing(
    values, unbroken, tmp_path, monkeypatch, checks
):
    answers = iter([0] * (checks - 1))
    with monkeypatch.context() as patch, pytest.raises(pretrain.Stopped):
        patch.setattr(Stopper, "reason", lambda _: next(answers, TIME_LIMIT))
        kit.train(tmp_path, **values | {"save_iters": 99})
    assert checkpoint.find(tmp_path).progress.needs_validation
    kit.assert_same_run(kit.train(tmp_path, **values), unbroken)


def test_a_stop_during_the_last_validation_leaves_it_to_the_resume(
    values, unbroken, tmp_path, monkeypatch
):
    validate, reasons = Validator.run, [0]

    def stop_in_the_last(self, *, with_test, **options):
        if with_test:
            reasons.append(TIME_LIMIT)
        return validate(self, with_test=with_test, **options)

    with monkeypatch.context() as patch, pytest.raises(pretrain.Stopped):
        patch.setattr(Stopper, "reason", lambda _: reasons[-1])
        patch.setattr(Validator, "run", stop_in_the_last)
        kit.train(tmp_path, **values | {"save_iters": 99})
    assert checkpoint.find(tmp_path).progress.needs_validation
    kit.assert_same_run(kit.train(tmp_path, **values), unbroken)


def test_a_checkpoint_without_weights_is_passed_over(values, unbroken, crashed):
    """Earlier releases wrote these, with a whole manifest, on ranks other than 0."""
    newest = kit.checkpoints(crashed(5))[-1]
    manifest = json.loads((newest / "checkpoint.json").read_bytes())
    del manifest["files"]["encoder/model.safetensors"]
    (newest / "encoder/model.safetensors").unlink()
    (newest / "checkpoint.json").write_text(json.dumps(manifest), "utf-8")
    kit.assert_same_run(kit.train(newest.parents[1], **values), unbroken)


def test_the_time_limit_saves_and_is_no_failure(values, tmp_path, command):
    status, _, err = command(
        "--config",
        kit.write_config(tmp_path / "a.yaml", **values, save=tmp_path / "run"),
        "--time-limit",
        "0.001s",
    )
    assert (
        status == 0
        and "Stopped by the time limit" in err
        and len(kit.checkpoints(tmp_path / "run")) == 1
    )


def test_load_resumes_into_a_new_folder_and_never_rewinds_its_own(values, unbroken, tmp_path):
    earlier = str(kit.checkpoints(unbroken)[4])
    for _ in range(2):
        kit.assert_same_run(kit.train(tmp_path, **values, load=earlier), unbroken)
    with pytest.raises(UserError, match="gone past"):
        kit.train(unbroken, **values, load=earlier)


def test_a_resume_at_step_one_million_replays_nothing(values, tmp_path):
    run = kit.train(tmp_path, **values | {"stages": [{"tasks": {"so": STEP}}]})
    long = values | {"stages": [{"tasks": {"so": 1_000_002 * STEP}}], "split": [85, 15]}
    (saved,) = kit.checkpoints(run)
    manifest = json.loads((saved / "checkpoint.json").read_text())
    manifest["progress"] |= {"step": 10**6, "tokens": 10**6 * STEP, "ends_stage": False}
    (stage,) = manifest["run"]["stages"]
    stage |= {"steps": {"so": 1_000_002}, "rows": dict.fromkeys(stage["rows"], 1_000_002 * 8)}
    (saved / "checkpoint.json").write_text(json.dumps(manifest))
    assert kit.metrics(kit.train(run, **long), "train")[-1]["step"] == 1_000_002


@pytest.mark.parametrize("damage", ["truncated", "altered", "no manifest"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(
    values, unbroken, crashed, damage, caplog
):
    newest = kit.checkpoints(run := crashed(6))[-1]
    content = (newest / "optimizer.safetensors").read_bytes()
    if damage == "no manifest":
        (newest / "checkpoint.json").unlink()
    else:
        (newest / "optimizer.safetensors").write_bytes(
            content[:-9] + b"123456789" * (damage == "altered")
        )
    kit.assert_same_run(kit.train(run, **values), unbroken)
    assert "Looking for an earlier checkpoint" in caplog.text


def test_a_full_disk_costs_no_earlier_checkpoint(values, unbroken, crashed, monkeypatch):
    def full(_, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = snapshot((run := crashed(1)) / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(saving, "save_file", full)
        kit.train(run, **values | {"keep_checkpoints": 1})
    assert snapshot(run / "checkpoints") == before
    kit.assert_same_run(kit.train(run, **values), unbroken)


def test_retention_keeps_the_newest_the_stage_ends_and_the_best(values, tmp_path):
    run = kit.train(tmp_path, **values | {"keep_checkpoints": 2, "eval_tokens": 1, "lr": 0.1})
    losses = {line["step"]: line["loss"]["mlm"] for line in kit.metrics(run, "valid")[1:]}
    kept = {4, 9, 10, min(losses, key=losses.get)}
    assert [path.name for path in kit.checkpoints(run)] == [f"step-{n:08d}" for n in sorted(kept)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 16}, "batch_size in stage 1 was 8, now 16"),
        ({"seed": 1}, "seed was 1234, now 1"),
        ({"lr": 0.5}, "lr in stage 1"),
        ({"rg_group": 2}, "rg_group"),
        ({"split": "70,30"}, "split"),
        ({"stages": STAGES[:1]}, "stage 2"),
        ({"masking": "word"}, "masking in stage 1 was token, now word"),
        ("corpus", "train_data in stage 1"),
    ],
)
def test_another_run_is_named_and_refused_and_nothing_is_overwritten(
    values, text, crashed, change, named
):
    before = snapshot(run := crashed(3))
    with pytest.raises(UserError, match=named):
        kit.train(
            run, **values | ({"train_data": text["train_data"]} if change == "corpus" else change)
        )
    assert snapshot(run) == before


def test_the_same_file_read_in_another_way_is_other_text(values, tmp_path):
    kit.train(tmp_path, **(values := values | {"stages": [{"tasks": {"mlm": STEP}}]}))
    with pytest.raises(UserError, match="train_data in stage 1 was"):
        kit.train(tmp_path, **values, text_layout="lines")


def test_a_resume_may_change_how_the_work_is_done_and_where_the_text_lies(
    values, unbroken, crashed, tmp_path
):
    moved = str(shutil.copy(values["train_data"], tmp_path / "moved.txt"))
    how = {
        "num_workers": 2,
        "checkpoint_activations": True,
        "log_interval": 1,
        "save_iters": 50,
        "train_data": moved,
    }
    torch.testing.assert_close(
        kit.tensors(kit.train(crashed(5), **values | how)), kit.tensors(unbroken), atol=0, rtol=0
    )


def test_a_finished_run_without_checkpoints_is_not_trained_over(values, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = snapshot(run)
    with pytest.raises(UserError, match="a model but no checkpoint"):
        kit.train(run, **values)
    assert snapshot(run) == before


def test_a_resume_needs_neither_what_it_loaded_nor_the_tokenizers_old_place(
    values, unbroken, crashed, tmp_path
):
    moved = str(shutil.copytree(values["tokenizer"], tmp_path / "moved"))
    kit.assert_same_run(
        kit.train(run := crashed(5), **values | {"tokenizer": moved, "load": "gone"}), unbroken
    )
    other = kit.save_tokenizer("bpe", kit.telltale_documents(), tmp_path / "other" / "moved")
    with pytest.raises(UserError, match="tokenizer was"):
        kit.train(run, **values | {"tokenizer": other})


def test_a_folder_that_is_not_ours_is_left_alone(values, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.txt").write_text("precious")
    with pytest.raises(UserError, match="holds a model"):
        kit.train(tmp_path, **values)


def test_export_replaces_only_an_export_and_keeps_what_stands_beside_it(unbroken, tmp_path):
    pretrain.export(kit.checkpoints(unbroken)[0], out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    (out / "README.md").write_text("edited")
    pretrain.export(unbroken, out)
    assert [(out / name).read_text() for name in ("notes.txt", "README.md")] == ["mine", "edited"]
    assert (out / "model.safetensors").read_bytes() == (
        unbroken / "model/model.safetensors"
    ).read_bytes()
    with pytest.raises(UserError, match="not an earlier export"):
        pretrain.export(unbroken, tmp_path)


def test_a_newer_format_is_refused_plainly(values, crashed):
    manifest = kit.checkpoints(run := crashed(3))[-1] / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        kit.train(run, **values)


def test_an_appended_stage_with_a_new_task_and_corpus_equals_a_fresh_run(
    values, unbroken, crashed, tmp_path, command
):
    other = kit.write_corpus(tmp_path / "other.txt", kit.telltale_documents(25, seed=4))
    stage = {"tasks": {"cap": 9 * STEP, "so": 3 * STEP}, "train_data": other, "seq_length": 72}
    run = kit.train(crashed(10), **values)
    config = kit.write_config(
        tmp_path / "a.yaml", **values | {"stages": [*STAGES, stage], "save": run, "log_interval": 1}
    )
    assert command("--config", config)[0] == 0
    assert yaml.safe_load((run / "config.yaml").read_text())["stages"][2]["rewarm"] is True
    assert kit.metrics(run)[: len(kit.metrics(unbroken))] == kit.metrics(unbroken)
    assert next(
        line["lr"] for line in kit.metrics(run, "train") if line["stage"] == "stage-3"
    ) == pytest.approx(1e-3)
    assert {line["set"] for line in kit.metrics(run, "valid") if line["stage"] == "stage-3"} == {
        "short.txt",
        "other.txt",
    }

    assert command("--config", run / "config.yaml", "--save", tmp_path / "fresh")[0] == 0
    torch.testing.assert_close(kit.tensors(tmp_path / "fresh"), kit.tensors(run), atol=0, rtol=0)
    assert (run / "model/model.safetensors").read_bytes() == (
        tmp_path / "fresh/model/model.safetensors"
    ).read_bytes()

    before = snapshot(run / "checkpoints"), kit.metrics(run)
    status, out, err = command("--config", config)
    assert status == 0 and "This run is finished" in err and "stage-3" in out
    assert (snapshot(run / "checkpoints"), kit.metrics(run)) == before


def test_add_tasks_is_one_command_that_can_be_repeated(values, crashed, command):
    run = crashed(10)
    for _ in range(2):
        assert (
            command(
                "--config", run / "config.yaml", "--save", run, "--add-tasks", f"cap={6 * STEP}"
            )[0]
            == 0
        )
        assert kit.metrics(run)[-1]["step"] == 16
    added = [line for line in kit.metrics(run, "train") if line["stage"] == "add-cap"]
    assert {task for line in added for task in line["loss"]} == {"mlm", "so", "rg", "tf_idf", "cap"}


def test_init_from_a_run_brings_its_heads_and_starts_new_ones_fresh(values, unbroken):
    rig = Rig.of(
        **values
        | {"stages": [{"tasks": {"so+cap": STEP}}], "init": str(unbroken), "tokenizer": None}
    )
    ours, theirs = (
        rig.engine().model.task_state(),
        load_file(kit.checkpoints(unbroken)[-1] / "tasks.safetensors"),
    )
    assert {
        key.split(".")[0] for key in ours if key in theirs and ours[key].equal(theirs[key])
    } == {"mlm", "so"}
    assert all(ours[key].equal(theirs[key]) for key in ours if not key.startswith("cap."))


def test_validation_does_not_depend_on_the_seed_and_the_test_split_waits_for_the_end(
    values, unbroken, tmp_path
):
    frozen = values | {
        "init": str(unbroken),
        "lr": 1e-12,
        "split": "70,15,15",
        "save_iters": 99,
        "eval_tokens": 5 * STEP,
    }
    runs = [kit.train(tmp_path / str(seed), **frozen | {"seed": seed}) for seed in (1, 2)]
    lines = [line for run in runs for line in kit.metrics(run, "valid")]
    assert [line["step"] for line in lines] == [0, 4, 5, 10] * 2
    assert all(line["loss"] == pytest.approx(lines[0]["loss"], rel=1e-5) for line in lines)
    assert [line["step"] for line in kit.metrics(runs[0], "test")] == [10]


def test_a_diverging_run_stops_and_saves_no_such_weights(values, tmp_path):
    with pytest.raises(
        UserError, match=r"diverged at step 4: the \w+ loss is not finite for 3 steps"
    ):
        kit.train(
            tmp_path,
            **values | {"lr": 1e30, "max_skipped_steps": 3, "save_iters": 2, "stages": STAGES[1:]},
        )
    assert kit.checkpoints(tmp_path) == []
