"""What earlier releases stored opens, reports, exports and goes on. See fixtures/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.numpy import load_file

import glue_eval
import pretrain
import released

EXPECTED = json.loads((released.FIXTURES / "release-2/expected.json").read_bytes())
RELEASE_3 = json.loads((released.FIXTURES / "release-3/expected.json").read_bytes())


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    return lambda name: released.unpack(name, tmp_path, monkeypatch)


@pytest.fixture
def succeed(command):
    """Runs a command that must succeed, and returns all that it printed."""

    def run(*words):
        status, out, err = command(*words)
        assert status == 0, err
        return out + err

    return run


def read_json(path):
    return json.loads(Path(path).read_bytes())


def stored_log(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_bytes().splitlines()]


def assert_holds(new, old, where=""):
    """Every value in `old` is in the same place in `new`, whose mappings may have more keys."""
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{where}/{key}"
            assert_holds(new[key], old[key], f"{where}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, value in enumerate(old):
            assert_holds(new[index], value, f"{where}/{index}")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


def assert_log_kept(run, before):
    lines = pretrain.metrics(run)
    assert_holds(lines[: len(before)], before)
    steps = [line["step"] for line in lines if line["split"] == "train"]
    assert steps == sorted(set(steps))


def last_validation(run):
    return [line for line in pretrain.metrics(run) if line["split"] == "valid"][-1]


def weights(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def newest_checkpoint(run):
    return max(Path(run, "checkpoints").glob("step-*"))


def assert_ends_as_released(run, expected):
    last, final = last_validation(run), weights(Path(run, "model"))
    assert (last["step"], last["tokens"]) == (expected["step"], expected["tokens"])
    *_, line = [  # A blend's scores follow those of the trained weights.
        line
        for line in pretrain.metrics(run)
        if (line["split"], line["step"], line.get("set"))
        == ("valid", last["step"], expected["set"])
    ]
    assert line["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    for name, row in expected["weights"].items():
        assert final[name][-1] == pytest.approx(row, abs=2e-5), name


def assert_same_scores(new, old):
    for name, entry in old["extra_tasks"].items():
        kept = {key: entry[key] for key in ("rows", "metrics", "score")}
        for part in {"test", "baseline"} & entry.keys():
            kept[part] = {key: entry[part][key] for key in ("rows", "metrics", "score")}
        if "gain" in entry:
            kept["gain"] = {key: entry["gain"][key] for key in ("mean", "low", "high")}
            if entry["rows"] < 30:  # So few rows now get no interval.
                kept["gain"] |= {"low": None, "high": None, "verdict": "unsound"}
        assert_holds(new["extra_tasks"][name], kept, name)


def trials(save):
    return sorted(path.parent.name for path in Path(save).glob("runs/*/result.json"))


@pytest.mark.parametrize(
    ("fixture", "run"),
    [
        ("format-1", "run"),
        ("study-1", "study/word/seed-1"),
        *[("release-2", run) for run in EXPECTED],
        *[("release-3", run) for run in RELEASE_3["runs"]],
    ],
)
def test_a_run_opens_reports_and_exports(fixture, run, unpack, succeed):
    unpack(fixture)
    before, stored = stored_log(run), weights(newest_checkpoint(run) / "encoder")
    succeed("report", run, "--to", "page.html")
    succeed("export", run, "--to", "exported")

    assert_log_kept(run, before)
    assert before[-1]["stage"] in Path("page.html").read_text("utf-8")
    embeddings = transformers.AutoModel.from_pretrained("exported").get_input_embeddings()
    assert embeddings.weight.tolist() == stored["bert.embeddings.word_embeddings.weight"]
    assert len(transformers.AutoTokenizer.from_pretrained("exported")) == len(embeddings.weight)


@pytest.mark.parametrize("run", ["staged", "branch", "adapting"])
def test_the_same_command_ends_with_the_releases_weights(run, unpack, succeed):
    unpack("release-2")
    before = stored_log(run)
    succeed(*EXPECTED[run]["command"])
    assert_log_kept(run, before)
    assert_ends_as_released(run, EXPECTED[run])


@pytest.mark.parametrize(("run", "lost"), [("branch", "text"), ("adapting", "cache")])
def test_a_resume_needs_the_stores_or_the_text_and_not_both(run, lost, unpack, succeed):
    unpack("release-2")
    shutil.rmtree(lost)
    succeed("--config", f"{run}/config.yaml")
    assert_ends_as_released(run, EXPECTED[run])


def test_a_checkpoint_branches_as_it_did(unpack, succeed):
    unpack("release-2")
    succeed("--load", "staged", "--save", "again", "--batch-size", 4)
    assert_log_kept("again", stored_log("staged"))
    assert_ends_as_released("again", EXPECTED["branch"])


@pytest.mark.parametrize(
    ("fixture", "run", "config"),
    [("format-1", "run", "run/config.yaml"), ("release-2", "edition-1", "edition-1.yaml")],
)
def test_a_first_edition_run_goes_on_under_todays_tasks(fixture, run, config, unpack, succeed):
    """Its rows are no longer built as they were, so its final weights are not the release's."""
    unpack(fixture)
    before, checkpoint = stored_log(run), newest_checkpoint(run)
    heads = load_file(checkpoint / "tasks.safetensors")
    succeed("--config", config)

    assert_log_kept(run, before)
    assert (last_validation(run)["step"], last_validation(run)["tokens"]) == (8, 2048)
    assert Path(run, "model/model.safetensors").exists()
    # Adam moves a weight by about the rate in a step, and the rate is falling from 0.01.
    if "fs.head.summary.weight" in heads:
        final = load_file(newest_checkpoint(run) / "tasks.safetensors")
        moved = final["fs.head.projection.weight"] - heads["fs.head.summary.weight"]
        assert 0 < abs(moved).max() < 0.02


def test_a_first_release_checkpoint_branches(unpack, succeed):
    unpack("format-1")
    succeed("--load", "run", "--save", "same")
    succeed("--load", "run", "--save", "smaller", "--batch-size", 4)
    succeed("--config", "run/config.yaml")
    assert weights("same/model") == weights("run/model")
    assert last_validation("smaller")["tokens"] == last_validation("run")["tokens"]


def test_a_finished_run_is_not_done_again_and_can_be_trained_on(unpack, succeed):
    unpack("release-2")
    before, done = stored_log("adapted"), trials("adapted/glue")
    scores = read_json("adapted/glue/results.json")
    assert "Did it help?" in succeed(*EXPECTED["adapted"]["command"])
    assert len(pretrain.metrics("adapted")) == len(before)
    assert_ends_as_released("adapted", EXPECTED["adapted"])
    # The only new trials are second tries of a seed that had collapsed.
    new = set(trials("adapted/glue")) - set(done)
    assert len(trials("adapted/glue")) == len(done) + len(new)
    assert all(
        read_json(f"adapted/glue/runs/{one}/result.json")["inputs"]["is_retry"] for one in new
    )
    assert_same_scores(read_json("adapted/glue/results.json"), scores)

    exported = weights("adapted/model")
    succeed("--config", "adapted/config.yaml", "--add-tasks", "cap=512", "--glue", "null")
    assert_log_kept("adapted", before)
    assert "cap" in last_validation("adapted")["loss"]
    assert weights("adapted/model") != exported
    assert "add-cap" in Path("adapted/report.html").read_text("utf-8")


def test_a_finished_run_is_extended_though_its_text_has_been_overwritten(unpack, succeed):
    unpack("release-2")
    before = stored_log("adapted")
    papers = Path("text/papers.txt")
    lines = papers.read_text("utf-8").splitlines()
    papers.write_text("\n".join(" ".join(line.split()[::-1]) for line in lines), "utf-8")
    out = succeed("extend", "adapted", "--train-data", papers, "--passes", 1, "--glue", "null")
    assert_log_kept("adapted", before)
    assert (
        "gain kept" in out and "papers.txt" in read_json("adapted/run.json")["stages"][-1]["rows"]
    )


@pytest.mark.parametrize(
    ("fixture", "store"),
    [("format-1", "store"), ("release-2", "cache/stores/317726de43d1a2e6a6bd7112b5859e5f")],
)
def test_a_store_trains_a_new_run(fixture, store, unpack, succeed):
    unpack(fixture)
    sizes = ["--num-layers", 1, "--hidden-size", 8, "--seq-length", 32, "--batch-size", 8]
    data = ["--train-data", store, "--tokenizer", f"{store}/tokenizer", "--eval-rows", 8]
    succeed(*sizes, *data, "--train-tokens", 512, "--save", "new")
    assert last_validation("new")["step"] == 2


@pytest.mark.parametrize(
    ("fixture", "config", "save"),
    [("finetuning-1", "settings.yaml", "save"), ("release-2", "harness.yaml", "harness")],
)
def test_a_harness_folder_gives_its_scores_with_no_new_trial(fixture, config, save, unpack):
    unpack(fixture)
    stored, done = read_json(f"{save}/results.json"), trials(save)
    models = {folder: weights(folder) for folder in Path(save).glob("models/*")}
    assert_same_scores(glue_eval.evaluate(glue_eval.load_settings(config)), stored)
    assert trials(save) == done
    assert {folder: weights(folder) for folder in models} == models


def test_kept_models_score_as_they_did(unpack):
    unpack("release-2")
    for name, entry in read_json("harness/results.json")["extra_tasks"].items():
        settings = glue_eval.load_settings(
            model=f"harness/models/{name}",
            extra_tasks=[f"tasks/{name}"],
            max_epochs=0,
            save=f"scored-{name}",
        )
        score = glue_eval.evaluate(settings)["extra_tasks"][name]["score"]
        assert score == pytest.approx(max(seed["score"] for seed in entry["seeds"]), abs=1e-4)


@pytest.mark.parametrize("fixture", ["study-1", "release-2"])
def test_a_study_keeps_its_runs_and_takes_another_seed(fixture, unpack, succeed):
    unpack(fixture)
    shutil.copytree(released.FIXTURES / "format-1/store", "store")  # study-1 trains on it
    before, model = read_json("study/comparison.json"), weights("study/word/seed-1/model")
    log, study = stored_log("study/word/seed-1"), Path("study.yaml")
    study.write_text(study.read_text("utf-8").replace("seeds: [1]", "seeds: [1, 2]"), "utf-8")
    succeed("compare", "--config", study)

    assert weights("study/word/seed-1/model") == model
    assert_log_kept("study/word/seed-1", log)
    after = read_json("study/comparison.json")
    assert after["seeds"] == [1, 2]
    for variant in ("token", "word"):
        assert len(after["samples"][variant]["mlm loss"]) == 2
    if fixture == "release-2":
        first = after["samples"]["word"]["colour test score"][0]
        assert [first] == pytest.approx(before["samples"]["word"]["colour test score"])


def test_a_run_that_awaits_its_blend_ends_with_the_releases_weights(unpack, succeed):
    unpack("release-3")
    before = stored_log("adapting")
    succeed(*RELEASE_3["runs"]["adapting"]["command"])
    assert_log_kept("adapting", before)
    assert_ends_as_released("adapting", RELEASE_3["runs"]["adapting"])


@pytest.mark.parametrize("run", ["adapted", "extended"])
def test_a_blended_run_is_not_blended_or_fine_tuned_again(run, unpack, succeed):
    unpack("release-3")
    log, done, scores = (
        stored_log(run),
        trials(f"{run}/glue"),
        read_json(f"{run}/glue/results.json"),
    )
    split = read_json(f"{run}/glue/splits/tickets/split.json")
    succeed(*RELEASE_3["runs"][run]["command"])
    assert stored_log(run) == log
    assert trials(f"{run}/glue") == done
    assert_ends_as_released(run, RELEASE_3["runs"][run])
    assert_same_scores(read_json(f"{run}/glue/results.json"), scores)
    assert_holds(read_json(f"{run}/glue/splits/tickets/split.json"), split)


def test_a_released_run_is_extended_and_keeps_its_split(unpack, succeed):
    unpack("release-3")
    log, rows = stored_log("adapted"), Path("adapted/glue/splits/tickets/test.jsonl").read_bytes()
    succeed("extend", "adapted", "--train-data", "text/february.txt", "--train-tokens", 1024)
    assert_log_kept("adapted", log)
    assert Path("adapted/glue/splits/tickets/test.jsonl").read_bytes() == rows
    assert pretrain.load_predictor("adapted")(["red ant red"])[0]["prediction"] == "warm"


def test_released_models_give_the_answers_that_they_gave(unpack):
    unpack("release-3")
    for model, expected in RELEASE_3["answers"].items():
        answers = pretrain.load_predictor(model)(RELEASE_3["texts"])
        # An int8 model's scale used to depend on the other rows of the batch.
        tolerance = 0.02 if model.endswith("int8") else 1e-4
        assert answers == [pytest.approx(answer, abs=tolerance) for answer in expected], model


def test_a_released_student_reports_its_stored_comparison(unpack, succeed):
    unpack("release-3")
    student = weights("student/model")
    succeed("report", "student", "--to", "page.html")
    assert "student in int8" in Path("page.html").read_text("utf-8")
    assert "student in int8" in succeed(*RELEASE_3["student"])
    assert weights("student/model") == student
