"""What the harness may do in its `save` folder, and what it writes there."""

import json
import resource
import signal

import pytest

import pretrain
import released
from backbones.kinds import read_kind
from data_utils.support.errors import UserError
from glue_eval import evaluate, load_settings


def put(path, text="precious"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


@pytest.mark.parametrize(
    "name", ["results.json", "models/rte/best.bin", "predictions/rte-dev.tsv", "submission.zip"]
)
def test_a_users_file_in_the_way_is_refused_before_any_training(score, done, tmp_path, name):
    file = put(tmp_path / "out" / name, '{"my": "results"}')
    with pytest.raises(UserError, match=file.name):
        score(keep_models=True, submission=True)
    assert (done, file.read_text("utf-8")) == ([], '{"my": "results"}')


def test_another_models_results_replace_ours_and_leave_the_users_files(score, make_model, tmp_path):
    save = tmp_path / "out"
    score(keep_models=True, tasks="rte,wnli", max_epochs=1)
    folders = [save, *(path for path in save.rglob("*") if path.is_dir())]
    theirs = [put(folder / "notes.txt") for folder in folders]
    score(max_epochs=1)
    score(keep_models=True, seeds=[1, 2, 3], max_epochs=1)
    score(model=make_model(seed=1), max_epochs=1)
    assert len(list(save.glob("models/*/model.safetensors"))) == 2
    assert not (save / "predictions/wnli-dev.tsv").exists()
    assert {file.read_text("utf-8") for file in theirs} == {"precious"}


def test_a_kept_model_that_is_replaced_stays_under_a_number(score, make_model, tmp_path):
    save, weights = tmp_path / "out", []
    for seed in (1, 1, 2, 3):
        score(model=make_model(seed=seed), keep_models=True, max_epochs=1)
        weights.append((save / "models/rte/model.safetensors").read_bytes())
    earlier = sorted(save.glob("earlier-models/*"))
    assert [folder.name for folder in earlier] == ["rte-1", "rte-2"]
    assert [(folder / "model.safetensors").read_bytes() for folder in earlier] == weights[1:3]
    assert len(set(weights)) == 3
    assert pretrain.load_predictor(earlier[0])([("red cat", "a dog")])[0]["prediction"]


def test_a_kept_model_outlives_being_scored_in_its_own_folder(score, tmp_path):
    score(keep_models=True)
    score(model=tmp_path / "out/models/rte", max_epochs=0)
    assert (tmp_path / "out/models/rte/model.safetensors").is_file()


def test_nothing_to_share_holds_a_local_path(score, toy_model, tmp_path):
    dev = put(tmp_path / "hue/dev.csv", "text,label\nred a,warm\nblue a,cool\n")
    put(tmp_path / "hue/train.csv", "text,label\nred,warm\nblue,cool\n")
    own = {"hue": {"folder": dev.parent, "dev": dev}}
    score(extra_tasks=own, baseline=toy_model, keep_models=True, cache_dir=tmp_path, max_epochs=1)
    for file in (tmp_path / "out").rglob("*.*"):
        assert file.is_dir() or tmp_path.parent.name.encode() not in file.read_bytes(), file
    results = json.loads((tmp_path / "out/results.json").read_bytes())
    assert results["model"]["name"] == toy_model.name


def test_a_full_disk_is_an_error_that_names_the_folder(score, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as failure:
            score(keep_models=True, max_epochs=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert failure.value.filename.startswith(str(tmp_path / "out/runs/rte"))


def test_a_released_folder_is_adopted_but_not_the_users_files_in_it(tmp_path, monkeypatch):
    released.unpack("release-2", tmp_path, monkeypatch)
    save = tmp_path.cwd() / "harness"
    notes = put(save / "models/names/notes.txt")
    evaluate(load_settings("harness.yaml", keep_models=False))
    kinds = {model.name: read_kind(model)[0].name for model in save.glob("models/*")}
    assert kinds == {"colour": "classification", "heat": "regression", "names": "tagging"}
    settings = load_settings("harness.yaml", keep_models=False)
    evaluate(settings.model_copy(update={"model": settings.baseline, "baseline": None}))
    assert notes.read_text("utf-8") == "precious"
    assert len(list(save.glob("models/*/model.safetensors"))) == 3
