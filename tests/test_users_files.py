"""A user's files, links and modes, in any folder that a command writes to, stay as they are."""

import json
import os
import random
import shutil

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import glue_eval.cli
import kit
from pretrain.cli import main

KINDS = ["file", "private file", "link to a file", "link to a folder"]
# These are names that we write somewhere, or will once the run goes on.
OUR_NAMES = ["README.md", "TRAINING.md", "config-resolved.yaml", "results.json", "step-00000003"]
EDITED = ["README.md", "report.html", "results.json", "config.yaml", "task.json"]


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A folder with a scored run, an export of it, and some more text."""
    folder = tmp_path_factory.mktemp("home")
    task = tmp_path_factory.mktemp("inputs") / "mine"
    task.mkdir()
    rng = random.Random(0)
    for part in ("train", "dev"):
        texts = [" ".join(rng.choices(kit.WORDS, k=9)) for _ in range(8)]
        rows = [json.dumps({"text": text, "label": "ab"[n % 2]}) for n, text in enumerate(texts)]
        (task / f"{part}.jsonl").write_text("\n".join(rows), "utf-8")
    tuning = {"lr": 1e-3, "max_epochs": 1, "seeds": [1], "baseline": None}
    values = tiny | {"train_tokens": 2 * kit.STEP, "save_iters": 1, "keep_checkpoints": 2}
    kit.train(folder / "run", **values, score_on=str(task), glue=tuning)
    assert main(["export", str(folder / "run"), "--to", str(folder / "export")]) == 0
    kit.write_corpus(task.parent / "more.txt", kit.telltale_documents(seed=1))
    return folder, task


def plant(path, kind, elsewhere):
    if kind.startswith("link"):
        path.symlink_to(elsewhere if "folder" in kind else elsewhere / "secret")
    else:
        path.write_text("mine", "utf-8")
        path.chmod(0o600 if "private" in kind else 0o644)


def state(path):
    status = path.lstat()
    content = path.readlink() if path.is_symlink() else path.read_bytes()
    return content, status.st_mode, status.st_mtime_ns


@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])  # Shrinking is slow.
@given(
    name=st.sampled_from(OUR_NAMES),
    kind=st.sampled_from(KINDS),
    edited=st.sampled_from([None, *EDITED]),
    seed=st.integers(0, 99),
)
@example(name=".env", kind="private file", edited="README.md", seed=0)
@example(name="corpus", kind="link to a folder", edited="config.yaml", seed=0)
def test_they_stay_or_the_command_is_refused(home, tmp_path_factory, name, kind, edited, seed):
    original, task = home
    folder = shutil.copytree(original, tmp_path_factory.mktemp("copy") / "home")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "secret").write_text("mine", "utf-8")
    folders = sorted(path for path in folder.rglob("*") if path.is_dir())
    if name in OUR_NAMES:
        # In every folder at once, the first refusal would hide what happens to the others.
        folders = random.Random(seed).sample(folders, len(folders) // 3)
    planted = [place / name for place in folders if not (place / name).exists()]
    for path in planted:
        plant(path, kind, elsewhere)
    for path in folder.rglob(edited or "nothing"):
        if path not in planted:
            path.write_bytes(path.read_bytes() + b"\n")
            planted.append(path)
    before = {path: state(path) for path in [*planted, elsewhere / "secret"]}

    run, export = str(folder / "run"), str(folder / "export")
    more = ["--train-data", str(task.parent / "more.txt"), "--train-tokens", str(3 * kit.STEP)]
    tuning = ["--extra-tasks", str(task), "--lr", "1e-2", "--max-epochs", "1", "--seeds", "1"]
    statuses = [
        main(["extend", run, *more]),
        main(["export", run, "--to", export]),
        main(["report", run]),
        glue_eval.cli.main(["--model", export, *tuning, "--save", f"{run}/glue"]),
    ]
    assert set(statuses) <= ({0, 2} if name in OUR_NAMES else {0})
    assert {path: os.path.lexists(path) and state(path) for path in before} == before
    assert [path.name for path in elsewhere.iterdir()] == ["secret"]
