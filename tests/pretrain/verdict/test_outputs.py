"""What a run hands on: the report, the trackers, the fine-tuning, a study's table and the demo."""

import base64
import errno
import json
import math
import os
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import kit
from data_utils.store import Store
from data_utils.support.markdown import to_text
from glue_eval import harness
from kit import STEP
from pretrain import UserError
from pretrain.verdict.report import write_report
from pretrain.verdict.study_table import START, study_markdown

pytestmark = pytest.mark.charts
HOSTILE = "<script>alert(1)</script> $x^$ größe 阶段"


@pytest.fixture(scope="module")
def glue(tmp_path_factory):
    """A `glue` block whose data is a few rows in RTE's layout."""
    (folder := tmp_path_factory.mktemp("glue") / "RTE").mkdir()
    rows = [f"{n}\td{n} cat\t{kit.WORDS[n % 2]}\t{'not_' * (n % 2)}entailment" for n in range(16)]
    for split in ("train", "dev"):
        (folder / f"{split}.tsv").write_text(
            "\n".join(["index\tsentence1\tsentence2\tlabel", *rows])
        )
    return {"data_dir": str(folder.parent), "tasks": "rte", "max_epochs": 1, "seeds": [1]}


@pytest.fixture(scope="module")
def run(tiny, glue, tmp_path_factory):
    stages = [{"name": HOSTILE, "tasks": {"so": 3 * STEP}}, {"tasks": {"cap": 3 * STEP}}]
    values = tiny | {"stages": stages, "tensorboard": True, "glue": glue | {"each_stage": True}}
    return kit.train(tmp_path_factory.mktemp("run"), **values)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            attributes = dict(attributes)
            svg = base64.b64decode(
                attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True
            )
            self.images[attributes["alt"]] = ElementTree.fromstring(svg)

    def handle_data(self, data):
        self.text += data + " "


def test_the_report_stands_alone_and_users_text_stays_text(run):
    page = Page(run / "report.html")
    assert not page.tags & {"script", "link", "iframe"} and HOSTILE in page.text
    assert {
        "learning rate",
        "gradient norm",
        "tokens per second",
        "so loss",
        "cap accuracy on telltale.txt",
    } <= set(page.images)
    assert HOSTILE in page.text.partition("Plan and pace")[2].partition("Learning and")[0]
    assert f"{kit.metrics(run, 'valid')[-1]['metrics']['mlm']['value']:.3f}" in page.text
    assert page.text.count("GLUE dev set") == 2 and "batch_size: 8" in page.text


def test_reports_overlay_runs_that_are_still_going(run, tmp_path, command):
    going = shutil.copytree(
        run, tmp_path / "going", ignore=shutil.ignore_patterns("glue", "model", "checkpoints")
    )
    content = (run / "metrics.jsonl").read_bytes()
    for cut in (0, len(content) // 2):
        (going / "metrics.jsonl").write_bytes(content[:cut])
        status, out, _ = command("report", going, run)
        page = Page(going / "report.html")
        assert (status, out.strip()) == (0, str(going / "report.html"))
        assert ": unfinished" in page.text and ": finished" in page.text
    assert command("report", tmp_path)[0] == 2


def test_a_short_spike_in_a_long_run_shows(run, tmp_path):
    copy = shutil.copytree(
        run, tmp_path / "copy", ignore=shutil.ignore_patterns("glue", "model", "checkpoints")
    )
    line = {"split": "train", "stage": "a", "lr": 1, "grad_norm": 1}
    losses = [900 if step == 7_013 else 2 + step % 2 for step in range(20_000)]
    lines = [
        line | {"step": step, "tokens": step, "loss": {"mlm": loss}}
        for step, loss in enumerate(losses)
    ]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "800" in map(str.strip, Page(write_report([copy])).images["mlm loss"].itertext())


def test_a_report_replaces_only_a_report(run, tmp_path, command, monkeypatch):
    (tmp_path / "mine.html").write_text("<p>my page</p>")
    for to in (run / "run.json", tmp_path / "mine.html", tmp_path / "notes.txt"):
        before = to.exists() and to.read_bytes()
        status, _, err = command("report", run, "--to", to)
        assert status == 2 and to.name in err and before == (to.exists() and to.read_bytes())
    assert (
        command("report", run, "--to", shutil.copy(run / "report.html", tmp_path / "old.page"))[0]
        == 0
    )

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", full)
    status, _, err = command("report", run)
    assert status and str(run / "report.html") in err and "No space" in err
    assert Page(run / "report.html").images


def test_scores_from_before_an_appended_stage_are_not_shown_as_final(run, tmp_path, command):
    copy = shutil.copytree(run, tmp_path / "copy")
    assert (
        command(
            "--config", copy / "config.yaml", "--add-tasks", f"tf={6 * STEP}", "--glue", "null"
        )[0]
        == 0
    )
    text = Page(copy / "report.html").text
    assert "copy: stage-2" in text and "the final model" not in text
    assert (kit.metrics(copy)[-1]["step"], kit.metrics(run)[-1]["step"]) == (
        12,
        6,
    )  # the copy was trained, not its source


@pytest.mark.parametrize("always_mlm", [False, True])
def test_forgetting_counts_from_when_a_task_is_first_trained(tiny, tmp_path, always_mlm):
    stages = [{"tasks": {tasks: STEP}} for tasks in ("so", "tf+cap", "mlm")]
    run = kit.train(tmp_path, **tiny, stages=stages, always_mlm=always_mlm)
    by_step = {"so": [0.5, 0.8, 0.7, 0.6], "tf": [9, 1, 2, 5], "mlm": [9, 1, 1.5, 1.8]}
    lines = kit.metrics(run)
    for line in (line for line in lines if "metrics" in line):
        for task, values in by_step.items():
            line["metrics"][task]["value"] = values[line["step"]]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    table = Page(write_report([run])).text.partition("Learning and")[2].partition("Losses")[0]
    rows = [row.split() for row in table.split("telltale.txt")]
    assert rows[0][-5:] == ["start", "stage-1", "stage-2", "stage-3", "forgot"]
    forgot = {row[0]: row[-1] for row in rows[1:] if row[0] in by_step}
    assert forgot == {"so": "0.200", "tf": "3.000", "mlm": "0.800" if always_mlm else "-"}


def test_tensorboard_gets_the_logged_losses(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    expected = {line["step"]: line["loss"]["mlm"] for line in kit.metrics(run, "train")}
    assert {event.step: event.value for event in events.Scalars("train/loss/mlm")} == pytest.approx(
        expected
    )
    assert len(events.Scalars("valid/telltale.txt/accuracy/so")) == 3


def test_wandb_logs_offline(tiny, tmp_path, monkeypatch):
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    for name, value in (
        offline | dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path))
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = kit.train(tmp_path / "run", **tiny, train_tokens=2 * STEP, wandb_project="tests")
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss/mlm" in log.read_bytes()
    assert repr(kit.metrics(run, "train")[-1]["loss"]["mlm"]).encode()[:12] in log.read_bytes()


def test_the_hand_off_is_checked_before_step_0_and_its_failure_costs_nothing(
    tiny, glue, tmp_path, monkeypatch
):
    values = tiny | {"train_tokens": STEP}
    for wrong, message in (
        ({"tasks": "cola"}, "CoLA"),
        ({"max_epoch": 1}, "max_epochs"),
        ({"save": "x"}, "save"),
    ):
        with pytest.raises(UserError, match=message):
            kit.train(tmp_path, **values, glue=glue | wrong)
        assert not (tmp_path / "metrics.jsonl").exists()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(harness, "evaluate", lambda *_, **__: 1 / 0)
        kit.train(tmp_path, **values, glue=glue)
    assert (tmp_path / "model" / "model.safetensors").exists() and (
        tmp_path / "report.html"
    ).exists()
    kit.train(tmp_path, **values, glue=glue)
    assert (
        json.loads((tmp_path / "glue" / "results.json").read_text())["tasks"]["rte"]["rows"] == 16
    )


@pytest.mark.slow
def test_a_study_runs_on_two_ranks_with_glue_and_is_not_done_twice(tiny, glue, tmp_path, command):
    variants = {"mlm": {"modes": "mlm"}, "mix": {"schedule": "sequential"}}
    base = tiny | {"modes": "so,cap", "train_tokens": 2 * STEP}
    block = {key: value for key, value in glue.items() if key != "seeds"}
    study = kit.write_config(
        tmp_path / "study.yaml", base=base, variants=variants, seeds=[1, 2], glue=block
    )
    words = ["compare", "--config", study, "--save", tmp_path / "out"]
    output = kit.run([*kit.torchrun(2), "-m", "pretrain", *words], tmp_path / "log")
    losses = [kit.metrics(tmp_path / f"out/mix/seed-{seed}")[-1]["loss"]["mlm"] for seed in (1, 2)]
    (row,) = re.findall(r"^mix  .*", output, re.MULTILINE)
    assert f"{np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}" in row and losses[0] != losses[1]
    assert all(word in output for word in (START, "rte score", "so forgot", "within the noise"))

    status, out, err = command(*words)
    assert status == 0 and row in out and err.count("This run is finished") == 4
    unfair = kit.write_config(
        tmp_path / "b.yaml", base=base, variants=variants | {"long": {"epochs": 9}}, save=tmp_path
    )
    status, _, err = command("compare", "--config", unfair)
    assert status == 2 and "Make them equal" in err


def test_only_a_difference_beyond_the_noise_is_marked():
    samples = {
        START: {},
        "a": {"x": [1, 2, 3], "y": [1.0, 1.1, 0.9]},
        "b": {"x": [3, 2, 4], "y": [2.1, 2.0, 1.9]},
    }
    text = to_text(study_markdown(samples))
    assert (
        re.search(r"b +3\.000 ± 1\.000 +2\.000 ± 0\.100\*", text)
        and "b: within the noise on x." in text
    )
    assert "noise is unknown" in study_markdown({START: {}, "a": {"x": [1]}, "b": {"x": [9]}})


@pytest.mark.skipif(sys.platform != "linux", reason="uses a pseudo-terminal")
@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_an_ascii_locale_does_no_harm(tiny, tmp_path):
    import fcntl
    import pty
    import struct
    import subprocess
    import termios

    stages = [{"name": "größe", "tasks": {"so": 60 * STEP}}]
    config = kit.write_config(tmp_path / "a.yaml", **tiny, stages=stages, save=tmp_path / "läuft")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with subprocess.Popen(
        [*kit.PRETRAIN, "--config", config], stdout=theirs, stderr=theirs, env=ascii_only
    ) as process:
        os.close(theirs)
        screen = b""
        with (
            pytest.raises(OSError),
            os.fdopen(ours, "rb", buffering=0) as terminal,
        ):  # raised when the child closes it
            while True:
                screen += terminal.read(4096)
    assert process.returncode == 0, screen
    assert re.search(
        r"größe +step \d+/60 +\d+%\|.*tokens/s.* left, mlm \d\.\d+ +so \d", screen.decode()
    )


def test_a_short_demo_goes_through_its_stages_and_its_task(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    status, out, err = command("--config", "stage.yaml", "--train-tokens", "20k", "--eval-rows", 16)
    assert status == 0, err
    assert all(words in out for words in ("Did it help?", "topics", "reference-or-docstring"))


@pytest.mark.slow
def test_the_demo_runs_offline_from_any_folder_and_beats_the_unigram_entropy(tmp_path):
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hf"),
        "PRETRAIN_CACHE": str(tmp_path / "cache"),
    }
    output = kit.run(
        [*kit.PRETRAIN, "--config", "stage.yaml"], tmp_path / "log", cwd=tmp_path, env=offline
    )
    (corpus,) = json.loads((tmp_path / "runs/demo/run.json").read_bytes())["data"]["train"].values()
    store = corpus["store"]
    odds = np.unique(Store(store).tokens, return_counts=True)[1] / len(Store(store).tokens)
    lines = kit.metrics(tmp_path / "runs" / "demo", "valid")
    assert lines[-1]["loss"]["mlm"] < -sum(p * math.log(p) for p in odds) - 0.5
    assert len({line["stage"] for line in lines}) >= 3
    assert all(
        words in output for words in ("Each task's scores", "reference-or-docstring", "To try next")
    )
    assert "Traceback" not in output and "warning" not in output.lower()
