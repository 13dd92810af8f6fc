"""Whole evaluations: scores, kept runs, transfer, label matching, and the files written."""

import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from data_utils.support.errors import UserError
from glue_eval.cli import main
from glue_eval.finetuning import worker
from glue_eval.scoring.outputs import write_submission
from glue_eval.scoring.tables import format_results

NLI = ["entailment", "neutral", "contradiction"]


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | changes), encoding="utf-8")


def test_one_command_learns_all_of_glue_and_writes_the_submission(toy_settings, capsys):
    flags = [
        f"--{key}={value}"
        for key, value in (toy_settings | {"tasks": "glue", "max_epochs": 8}).items()
    ]
    assert main([*flags, "--submission"]) == 0
    save = toy_settings["save"]
    results = json.loads((save / "results.json").read_bytes())
    assert capsys.readouterr().out == format_results(results) + "\n"
    assert list(results["tasks"]) == [
        "cola",
        "sst2",
        "mrpc",
        "stsb",
        "qqp",
        "mnli",
        "mnli-mm",
        "qnli",
        "rte",
        "wnli",
    ]
    assert all(task["score"] > 0.9 and task["rows"] == 12 for task in results["tasks"].values())
    assert results["averages"]["leaderboard"]["missing"] == []
    assert results["versions"]["torch"] == torch.__version__
    assert "not on the official dev sets" in format_results(results)
    assert (save / "predictions/rte-dev.tsv").read_text(encoding="utf-8").splitlines()[:3] == [
        "index\tprediction\tlabel",
        "0\tentailment\tentailment",
        "1\tnot_entailment\tnot_entailment",
    ]

    with zipfile.ZipFile(save / "submission.zip") as archive:
        files = {name: archive.read(name).decode().splitlines() for name in archive.namelist()}
    similarities = [float(line.split("\t")[1]) for line in files.pop("STS-B.tsv")[1:]]
    assert 0 <= similarities[3] < similarities[4] < similarities[5] <= 5
    expected = dict.fromkeys(["CoLA", "SST-2", "MRPC", "QQP", "WNLI"], "010101")
    expected |= dict.fromkeys(["QNLI", "RTE"], ["entailment", "not_entailment"] * 3)
    expected |= dict.fromkeys(["MNLI-m", "MNLI-mm", "AX"], NLI * 2)
    assert files == {
        f"{name}.tsv": [
            "index\tprediction",
            *(f"{index}\t{answer}" for index, answer in enumerate(answers)),
        ]
        for name, answers in expected.items()
    }


def test_the_submission_clips_similarity_and_says_what_it_lacks(tmp_path):
    [note] = write_submission(tmp_path / "s.zip", {"STS-B": [-0.3, 2.5, 5.4], "RTE": [None]})
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        assert archive.read("STS-B.tsv") == b"index\tprediction\n0\t0.000\n1\t2.500\n2\t5.000\n"
    assert "RTE" in note
    assert "STS-B" not in note


def test_the_grid_picks_the_best_median_and_says_so(score, capsys):
    state = torch.get_rng_state()
    results = score(lr=[1e-9, 1e-2], seeds=[1, 2, 3])
    task = results["tasks"]["rte"]
    assert (task["lr"], task["metrics"], [seed["seed"] for seed in task["seeds"]]) == (
        1e-2,
        {"accuracy": 1},
        [1, 2, 3],
    )
    assert task["grid"][0]["score"] < 1
    assert "best of 2 on the dev set" in format_results(results)
    assert "over only 1 of its 9" in format_results(results)
    assert capsys.readouterr().out == ""
    assert torch.equal(torch.get_rng_state(), state)


def test_a_seed_decides_a_run(score, tmp_path):
    first = score(tasks="stsb", seeds=[1, 2])["tasks"]["stsb"]["seeds"]
    alone = score(tasks="stsb", seeds=[2], save=tmp_path / "other")["tasks"]["stsb"]["seeds"]
    assert first[0]["metrics"] != first[1]["metrics"] == alone[0]["metrics"]


def test_a_collapsed_seed_is_flagged_and_still_counted(score, monkeypatch):
    finetune = worker.finetune

    def collapse_seed_2(model, *arguments, seed, **options):
        progress = finetune(model, *arguments, seed=seed, **options)
        model.classifier.weight.data *= seed != 2
        return progress

    monkeypatch.setattr(worker, "finetune", collapse_seed_2)
    results = score(tasks="rte,stsb", seeds=[1, 2, 3])
    rte, stsb = results["tasks"].values()
    assert [seed["collapsed"] for seed in rte["seeds"]] == [False, True, False]
    assert rte["spread"]["accuracy"] == pytest.approx({"min": 0.5, "max": 1, "std": 12**-0.5})
    assert stsb["seeds"][1]["metrics"] == {"pearson": None, "spearman": None}
    table = format_results(results)
    assert table.splitlines()[2].split()[:8] == [
        "RTE",
        "accuracy",
        "12",
        "100.0",
        "28.9",
        "100.0",
        "50.0!",
        "100.0",
    ]
    assert "undefined!" in table
    assert "RTE: seed 2 gave every row the same answer." in table


def test_a_diverged_run_is_reported_in_valid_json(score, tmp_path):
    results = score(tasks="stsb", lr=1e30)
    assert results["tasks"]["stsb"]["score"] is None
    assert "seed 1 diverged" in format_results(results)
    assert (
        json.loads((tmp_path / "out/results.json").read_bytes(), parse_constant=pytest.fail)
        == results
    )


def test_runs_are_kept_by_the_content_of_model_data_and_settings(
    score, done, toy_model, toy_glue, make_model, tmp_path
):
    def runs_done(**overrides):
        done.clear()
        score(**{"max_epochs": 1} | overrides)
        return len(done)

    model, data = (
        shutil.copytree(toy_model, tmp_path / "model"),
        shutil.copytree(toy_glue, tmp_path / "data"),
    )
    assert runs_done() == 1
    assert runs_done(model=model, data_dir=data) == 0
    assert runs_done(seeds=[1, 2], tasks="rte,wnli") == 3
    assert runs_done(weight_decay=0.1) == 1
    shutil.copy(make_model(seed=1) / "model.safetensors", model)
    assert runs_done(model=model) == 1
    with (data / "RTE/train.tsv").open("a", encoding="utf-8") as file:
        file.write("48\tred\tcat\tentailment\n")
    assert runs_done(data_dir=data) == 1
    assert [runs_done(seeds=[1, 2], submission=True) for _ in range(2)] == [
        1,
        0,
    ]  # only the best is repeated


def test_a_damaged_run_is_redone_and_a_newer_one_refused(score, done, tmp_path):
    score(max_epochs=1)
    [record] = tmp_path.glob("out/runs/*/result.json")
    record.write_text("{", encoding="utf-8")
    score(max_epochs=1)
    assert len(done) == 2
    record.write_text('{"format_version": 99}', encoding="utf-8")
    with pytest.raises(UserError, match="format version 99"):
        score(max_epochs=1)


def test_transfer_starts_from_the_earlier_model_and_is_disclosed(
    score, done, monkeypatch, tmp_path
):
    finetune, starts = worker.finetune, {}

    def watch(model, *arguments, title, **options):
        starts[title.split(",")[0]] = (
            model.bert.embeddings.position_embeddings.weight.detach().clone()
        )
        return finetune(model, *arguments, **options)

    monkeypatch.setattr(worker, "finetune", watch)
    results = score(tasks="rte,wnli,mnli", transfer_from="mnli", transfer_to="rte")
    assert len(done) == 3
    [kept] = tmp_path.glob("out/runs/mnli-*/model/model.safetensors")
    assert torch.equal(starts["RTE"], load_file(kept)["bert.embeddings.position_embeddings.weight"])
    assert torch.equal(starts["WNLI"], starts["MNLI"])
    assert not torch.equal(starts["RTE"], starts["MNLI"])
    assert [results["tasks"][name]["transfer_from"] for name in ("rte", "wnli", "mnli")] == [
        ["mnli"],
        [],
        [],
    ]
    assert "RTE: the model was first fine-tuned on MNLI." in format_results(results)
    kept.unlink()  # as to free the disk
    assert score(tasks="qnli", transfer_from="mnli")["tasks"]["qnli"]["score"] == 1


def test_a_fine_tuned_models_outputs_are_matched_by_name(score, toy_glue, tmp_path):
    score(transfer_from="mnli", max_epochs=8)
    [model] = tmp_path.glob("out/runs/mnli-*/model")
    for train in toy_glue.glob("*/train.tsv"):
        train.unlink()
    full = "Logic\tPremise\tHypothesis\tLabel\n"
    full += "\tred a\tred a\tentailment\n\tblue a\tblue a\tcontradiction\n"
    (toy_glue / "diagnostic/diagnostic-full.tsv").write_text(full, encoding="utf-8")
    weights = load_file(model / "model.safetensors")
    weights |= {name: weights[name].flip(0) for name in ("classifier.weight", "classifier.bias")}
    save_file(weights, model / "model.safetensors", {"format": "pt"})

    def scores(**overrides):
        tasks = score(**{"model": model, "max_epochs": 0, "tasks": "mnli"} | overrides)["tasks"]
        return {name: task["metrics"] for name, task in tasks.items()}

    perfect = {"mnli": {"accuracy": 1}, "mnli-mm": {"accuracy": 1}, "ax": {"mcc": 1}}
    assert scores()["mnli"] == {
        "accuracy": pytest.approx(1 / 3)
    }  # its config now has the order wrong
    edit_config(model, id2label=dict(enumerate(["CONTRADICTION", "NEUTRAL", "ENTAILMENT"])))
    assert scores() == perfect
    assert scores(tasks="rte") == {"rte": {"accuracy": 1}}
    edit_config(model, id2label={number: f"LABEL_{number}" for number in range(3)})
    with pytest.raises(UserError, match="--model-labels"):
        scores()
    assert scores(model_labels=NLI[::-1]) == perfect
    with pytest.raises(UserError, match="STS-B needs a single score"):
        scores(tasks="stsb")


def test_scoring_needs_a_fine_tuned_head(score):
    with pytest.raises(UserError, match="no fine-tuned head"):
        score(max_epochs=0)


def test_a_run_folder_means_its_model(score, toy_model, tmp_path):
    run = tmp_path / "run"
    (run / "checkpoints/10").mkdir(parents=True)
    for marker in (run / "run.json", run / "checkpoints/10/checkpoint.json"):
        marker.write_text("{}", encoding="utf-8")
        with pytest.raises(UserError, match=r"python -m pretrain export .* --to DIR"):
            score(model=marker.parent)
    shutil.copytree(toy_model, run / "model")
    assert score(model=run)["tasks"]["rte"]["score"] == 1


def test_the_users_own_tasks_are_not_called_glue(score, tmp_path):
    tasks = {}
    for name, labels in {"colour": ["warm", "cool"], "heat": [0.5, -1.5]}.items():
        rows = [
            {"text": f"{cue} cat", "label": label}
            for cue, label in zip(["red", "blue"], labels, strict=True)
        ]
        (file := tmp_path / f"{name}.jsonl").write_text(
            "\n".join(map(json.dumps, rows * 24)), encoding="utf-8"
        )
        tasks[name] = {"train": file, "dev": file}
    results = score(tasks=[], data_dir=tmp_path / "unused", extra_tasks=tasks, patience=3)
    assert (results["tasks"], results["averages"]) == ({}, {})
    assert results["extra_tasks"]["colour"]["metrics"] == {"accuracy": 1, "macro_f1": 1}
    assert results["extra_tasks"]["heat"]["metrics"]["pearson"] == pytest.approx(1)
    assert "glue" not in format_results(results).lower()
    assert "best validation" in format_results(results)

    (dev := tmp_path / "dev.csv").write_text("text,label\nred,warm\nblue,cooll\n", encoding="utf-8")
    with pytest.raises(
        UserError, match=r"dev\.csv, line 3: 'cooll' is not a label .* Did you mean 'cool'"
    ):
        score(tasks=[], extra_tasks={"colour": tasks["colour"] | {"dev": dev}})


@pytest.mark.slow
def test_a_public_checkpoint_gets_its_published_score(score, real_data, hub_model):
    model = hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    results = score(
        model=model, data_dir=real_data / "glue", tasks="sst2", max_epochs=0, max_seq_length=128
    )
    assert results["tasks"]["sst2"]["metrics"] == {"accuracy": 794 / 872}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_fine_tuning_on_a_gpu(score):
    assert score(device="cuda", patience=5)["tasks"]["rte"]["score"] == 1
