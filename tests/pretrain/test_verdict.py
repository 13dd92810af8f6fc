"""Did it help? A run's verdict, `evaluate` and a study, from a model that knows one language."""

import html
import json
import random
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertConfig,
    BertForPreTraining,
    BertModel,
)

import glue_eval
import kit
import pretrain
from data_utils.store import Store
from pretrain.training.step import Engine
from pretrain.verdict.study_table import START

ROWS = {"batch_size": 8, "seq_length": 48, "eval_rows": 32}
TUNING = {"max_epochs": 6, "lr": 1e-2, "batch_size": 16}
OLD, NEW = kit.WORDS[:8], kit.WORDS[8:]  # hedgehog, in two pieces, is among the old


def write_language(path, words, seed, count=40):
    rng = random.Random(seed)
    return kit.write_corpus(
        path, [[" ".join(rng.choices(words, k=12)) + " ." for _ in range(5)] for _ in range(count)]
    )


@pytest.fixture(scope="module")
def world(text, tmp_path_factory):
    """A stock model whose head expects the old words, text in old and new ones, and a task."""
    folder = tmp_path_factory.mktemp("world")
    tokenizer = AutoTokenizer.from_pretrained(text["tokenizer"])
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    model = BertForPreTraining(
        BertConfig(vocab_size=len(tokenizer), pad_token_id=1, initializer_range=0.1, **sizes)
    )
    model.cls.predictions.bias.data[
        tokenizer(" ".join([*OLD, "."]), add_special_tokens=False)["input_ids"]
    ] = 4
    for name, one in {"start": model, "headless": BertModel(model.config)}.items():
        one.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    for seed, (name, words) in enumerate(
        {"old": OLD, "new": NEW, "more-old": OLD, "more-new": NEW}.items()
    ):
        write_language(folder / f"{name}.txt", words, seed)
    (folder / "task").mkdir()
    rng = random.Random(0)
    for split, count in (("train", 64), ("dev", 32)):
        texts = [" ".join([*rng.choices(OLD, k=6), NEW[n % 2]]) for n in range(count)]
        rows = [json.dumps({"text": text, "label": "ab"[n % 2]}) for n, text in enumerate(texts)]
        (folder / "task" / f"{split}.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def adapting(world):
    sets = {name: str(world / f"more-{name}.txt") for name in ("new", "old")}
    values = {
        "init": str(world / "start"),
        "train_data": str(world / "new.txt"),
        "valid_data": sets,
    }
    return ROWS | values | {"train_tokens": 20 * kit.STEP, "lr": 1e-2}


@pytest.fixture(scope="module")
def adapted(adapting, tmp_path_factory):
    return kit.train(tmp_path_factory.mktemp("runs") / "it's new", **adapting, masking="word")


@pytest.fixture
def glue(world):
    files = {split: str(world / "task" / f"{split}.jsonl") for split in ("train", "dev")}
    return {"tasks": [], "extra_tasks": {"mine": files}, "seeds": [1, 2]} | TUNING


def losses(run, name):
    return [line["loss"]["mlm"] for line in kit.metrics(run, "valid") if line["set"] == name]


def section(text, heading):
    return " ".join(text.partition(f"\n{heading}:\n")[2].strip().partition("\n\n")[0].split())


def advised(text):
    lines = text.partition("To try next:\n")[2].partition("\n\n")[0].splitlines()
    return [shlex.split(line)[3:] for line in lines if line.startswith("    python -m pretrain")]


def test_one_stage_forgets_what_a_pretrained_start_knew_and_says_so_first(adapted, command):
    status, out, _ = command("--config", adapted / "config.yaml")
    (new_before, new_after), (old_before, old_after) = (
        losses(adapted, "new"),
        losses(adapted, "old"),
    )
    assert new_after < new_before - 1 and old_after > old_before + 1
    assert status == 0 and out.strip().startswith("Did it help? In part") and "learnt" not in out
    assert f"on new: from {new_before:.3f} to {new_after:.3f}" in section(out, "Better")
    assert f"on old: from {old_before:.3f} to {old_after:.3f}" in section(out, "Worse")
    assert re.search(rf"^old +mlm .* {old_after - old_before:.3f}$", out, re.MULTILINE)
    for file in ("model/README.md", "report.html"):
        page = html.unescape((adapted / file).read_text("utf-8"))
        assert page.index("worse on the held-out text 'old'") < page.index(
            "Stage" if "md" in file else "Plan"
        )
    assert str(adapted.parent) not in (adapted / "model/README.md").read_text("utf-8")


@pytest.mark.slow
def test_every_advised_command_works_as_typed(
    adapting, adapted, world, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(world / "task", "MY_TASK")
    shutil.copytree(adapted, "my run")
    harmed = adapting | {
        "valid_data": adapting["valid_data"]["old"],
        "train_tokens": 4 * kit.STEP,
        "eval_tokens": 1,
    }
    out = command("--config", kit.write_config(tmp_path / "a.yaml", **harmed, save="harmed"))[1]
    assert "No. It got worse" in out
    commands = advised(out)[:2] + advised(command("--config", "my run/config.yaml")[1])
    for words in commands:
        status, _, err = command(*words)
        assert status == 0, (words, err)
    made = {path.name for path in tmp_path.glob("*-*")}
    assert made == {"harmed-best", "harmed-blend", "my run-blend"}
    assert (
        "gain"
        in json.loads(Path("my run/glue/results.json").read_bytes())["extra_tasks"]["MY_TASK"]
    )
    assert (
        "predict 'my run/glue/models/MY_TASK'"
        in command("--config", "my run/config.yaml", "--score-on", "MY_TASK")[1]
    )
    first, *_, last = losses(tmp_path / "harmed", "valid")[1:]
    best, blend = (
        Path(f"harmed-{name}/README.md").read_text("utf-8") for name in ("best", "blend")
    )
    assert (
        f"to {first:.3f}" in best
        and f"{last:.3f}" not in best + blend
        and "No scores are known" in blend
    )


def test_a_run_that_ends_early_is_judged_by_the_weights_that_it_keeps(adapting, tmp_path, command):
    values = adapting | {
        "valid_data": adapting["valid_data"]["old"],
        "eval_tokens": 1,
        "patience": 2,
    }
    out = command(
        "--config", kit.write_config(tmp_path / "a.yaml", **values, save=tmp_path / "run")
    )[1]
    start, kept, *_, last = losses(tmp_path / "run", "valid")
    assert kept < last
    for page in (
        out,
        *(
            (tmp_path / "run" / file).read_text("utf-8")
            for file in ("model/README.md", "report.html")
        ),
    ):
        assert f"from {start:.3f} to {kept:.3f}" in page and f" {last:.3f}" not in page
    assert "ended early" in out and f"{kept - start:.3f}" in out


def test_the_start_is_the_default_baseline_and_a_model_that_stood_still_gains_nothing(
    adapting, glue, tmp_path, command
):
    values = adapting | {
        "lr": 1e-12,
        "train_tokens": kit.STEP,
        "glue": glue,
        "save": tmp_path / "run",
    }
    out = command("--config", config := kit.write_config(tmp_path / "a.yaml", **values))[1]
    results = json.loads((tmp_path / "run/glue/results.json").read_bytes())
    assert (
        results["extra_tasks"]["mine"]["gain"]["mean"] == 0
        and results["baseline"]["name"] == "start"
    )
    answer = "No: it shows no gain over the starting model beyond the noise on mine."
    card = tmp_path / "run/model/README.md"
    assert (
        answer in out
        and answer in card.read_text("utf-8")
        and answer in (tmp_path / "run/report.html").read_text("utf-8")
    )
    assert all(
        words in section(out, "Within the noise") for words in ("mine, dev", "on new", "on old")
    )

    card.write_text("my own words")
    assert command("--config", config, "--glue", json.dumps(glue | {"seeds": [1, 2, 3]}))[0] == 0
    assert card.read_text("utf-8") == "my own words" and "3 seeds" in card.with_name(
        "TRAINING.md"
    ).read_text("utf-8")
    out = command("--config", config, "--glue", json.dumps(glue | {"baseline": None}))[1]
    assert "with no baseline" in section(out, "Not compared")


def test_from_scratch_the_baseline_is_the_model_of_step_0(tiny, glue, tmp_path):
    run = kit.train(
        tmp_path, **tiny | {"lr": 1e-12}, train_tokens=kit.STEP, glue=glue | {"baseline": "start"}
    )
    start, end = (
        load_file(run / folder / "model.safetensors") for folder in ("glue/start", "model")
    )
    torch.testing.assert_close(start, end, atol=1e-9, rtol=0)
    assert "over the untrained model" in (run / "model/README.md").read_text("utf-8")


def test_a_new_vocabulary_is_held_against_the_start_by_fine_tuning_only(
    adapting, world, glue, tmp_path, command
):
    corpus = write_language(tmp_path / "a.txt", ["hedgehogs", "hedgehog", "ants", "cats"], 0)
    values = adapting | {
        "train_data": corpus,
        "new_words": 2,
        "train_tokens": kit.STEP,
        "glue": glue,
    }
    out = command(
        "--config", kit.write_config(tmp_path / "a.yaml", **values, save=tmp_path / "run")
    )[1]
    assert "another vocabulary" in section(out, "Not compared")
    assert not re.search(r"\sfrom\s+\d", out.partition("Each task")[0])
    assert "forgot" not in out
    alone = glue_eval.evaluate(
        glue_eval.load_settings(model=world / "start", save=tmp_path / "alone", **glue)
    )
    results = json.loads((tmp_path / "run/glue/results.json").read_bytes())
    assert results["baseline"]["sha256"] == alone["model"]["sha256"] != results["model"]["sha256"]


def test_the_card_shows_names_as_text_and_names_a_branchs_parent(adapting, tmp_path):
    names = ["a|b", "<b>x</b> &amp;", "two\nlines", "*c* _d_ `e` [f](g) \\"]
    stages = [{"name": name, "tasks": {"mlm": kit.STEP}} for name in names]
    values = {key: value for key, value in adapting.items() if key != "train_tokens"} | {
        "stages": stages
    }
    values["valid_data"] = {"<i>|_x_": adapting["valid_data"]["old"]}
    parent = kit.train(tmp_path / "parent", **values)
    branch = kit.train(
        tmp_path / "branch", **values | {"lr": 1e-3}, load=str(kit.checkpoints(parent)[0])
    )
    parsed = (
        MarkdownIt()
        .enable("table")
        .parse((branch / "model/README.md").read_text("utf-8").partition("\n# ")[2])
    )
    inline = [token.children for token in parsed if token.type == "inline"]
    texts = ["".join(piece.content for piece in pieces) for pieces in inline]
    assert {name.replace("\n", " ") for name in names} <= set(texts) and any(
        "on <i>|_x_:" in one for one in texts
    )
    assert not {piece.type for pieces in inline for piece in pieces} & {
        "html_inline",
        "em_open",
        "link_open",
    }
    assert Counter(token.type for token in parsed)["td_open"] == 5 * len(names)
    assert any("branched off the run parent at step 1" in one for one in texts)
    assert "A branch of parent at step 1" in (branch / "report.html").read_text("utf-8")


def test_a_branch_that_masks_more_is_not_called_worse(adapting, tmp_path, command):
    values = adapting | {"lr": 1e-9, "train_tokens": 2 * kit.STEP, "save_iters": 1}
    first = kit.checkpoints(kit.train(tmp_path / "parent", **values))[0]
    out = command(
        "--load", first, "--save", tmp_path / "branch", "--mask-rate", 0.6, "--masking", "word"
    )[1]
    assert (
        "not scored in this way" in section(out, "Not compared")
        and "Did it help? That cannot be told" in out
    )
    assert re.search(r"^old +mlm +loss +[\d.]+ +- +[\d.]+ +-$", out, re.MULTILINE)


def test_a_head_that_training_left_behind_is_not_exported(adapting, tmp_path, command):
    values = {key: value for key, value in adapting.items() if key != "train_tokens"}
    stages = [{"tasks": {"mlm": kit.STEP}}, {"tasks": {"rtd": 4 * kit.STEP}}]
    run = kit.train(tmp_path / "run", **values, stages=stages)
    early = pretrain.export(run, tmp_path / "early", stage="stage-1")
    for model, has_head in ((early, True), (run / "model", False)):
        weights = load_file(model / "model.safetensors")
        assert any("predictions" in name for name in weights) == has_head
        assert ("fill-mask" in (model / "README.md").read_text("utf-8")) == has_head


def test_learning_a_new_head_is_never_better(adapting, world, tmp_path, command):
    values = adapting | {
        "init": str(world / "headless"),
        "valid_data": adapting["valid_data"]["new"],
    }
    config = kit.write_config(tmp_path / "a.yaml", **values | {"train_tokens": 60 * kit.STEP})
    out = command("--config", config, "--save", tmp_path / "run")[1]
    start, end = losses(tmp_path / "run", "valid")
    assert end < start - 1 and "got better" not in out and not section(out, "Better")


def test_scored_rows_are_never_pretrained_on_or_else_never_scored(
    adapting, world, glue, tmp_path, command
):
    lines = (world / "task/dev.jsonl").read_text("utf-8").splitlines()
    leaked = [json.loads(line)["text"] for line in lines[:2]]
    corpus = tmp_path / "leaky.txt"
    corpus.write_text("\n\n".join([(world / "new.txt").read_text("utf-8"), *leaked]))
    values = adapting | {"train_data": str(corpus), "train_tokens": kit.STEP}

    def pretrained_on(run):
        store = Store(
            json.loads((run / "run.json").read_bytes())["data"]["train"]["leaky.txt"]["store"]
        )
        return set(map(store.tokenizer.piece, store.tokens.tolist()))

    def entry(run):
        return json.loads((run / "glue/results.json").read_bytes())["extra_tasks"]["mine"]

    early = kit.train(tmp_path / "early", **values, glue=glue)
    assert not pretrained_on(early) & set(OLD) and entry(early)["rows"] == 32
    late = kit.train(kit.train(tmp_path / "late", **values), **values, glue=glue)
    assert pretrained_on(late) & set(OLD)
    assert (entry(late)["rows"], entry(late)["left_out"]) == (30, 2)

    page = html.unescape((early / "report.html").read_text("utf-8"))
    assert all(words in page for words in ("TF-IDF", "weakest first", "leaky.txt"))
    for shared in ("report.html", "model/README.md", "glue/results.json"):
        assert str(tmp_path.parent) not in (early / shared).read_text("utf-8")


def test_too_few_rows_give_no_verdict(adapting, world, glue, tmp_path, command):
    few = tmp_path / "dev.jsonl"
    few.write_text("\n".join((world / "task/dev.jsonl").read_text("utf-8").splitlines()[:3]))
    glue["extra_tasks"]["mine"]["dev"] = str(few)
    config = kit.write_config(
        tmp_path / "a.yaml", **adapting | {"train_tokens": kit.STEP}, glue=glue
    )
    out = command("--config", config, "--save", tmp_path / "run")[1]
    assert "Did it help? That cannot be told" in out and "too few rows" in section(out, "Unsound")


def test_a_short_held_out_text_gives_no_verdict_however_often_it_is_read(
    adapting, tmp_path, command
):
    short = write_language(tmp_path / "short.txt", NEW, 9, count=1)
    config = kit.write_config(tmp_path / "a.yaml", **adapting | {"valid_data": short})
    out = command("--config", config, "--save", tmp_path / "run")[1]
    start, end = losses(tmp_path / "run", "valid")
    assert end < start - 1 and "Did it help? That cannot be told" in out
    assert "too few targets" in section(out, "Unsound") and "±" not in out


def test_a_new_head_that_did_not_move_is_not_called_learnt(adapting, tmp_path, command):
    values = adapting | {"modes": "mlm,wlen", "lr": 1e-12, "train_tokens": kit.STEP}
    config = kit.write_config(tmp_path / "a.yaml", **values)
    run = tmp_path / "run"
    command("--config", config, "--save", run)
    # Like `project`'s, this head now beats the trivial guess before any training.
    lines = kit.metrics(run)
    for line in (line for line in lines if "metrics" in line):
        line["metrics"]["wlen"]["baseline"] = 1e3
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    card = (pretrain.export(run, tmp_path / "model") / "README.md").read_text("utf-8")
    assert "wlen" in section(card, "Within the noise") and "Learnt" not in card
    assert "±0.001" in card and "±0.000" not in card


def test_the_verdict_is_stored_for_scripts(adapted):
    text = (adapted / "verdict.json").read_text("utf-8")
    verdict = json.loads(text)
    assert (verdict["format_version"], verdict["step"]) == (1, 20)
    assert verdict["answer"] in (adapted / "model/README.md").read_text("utf-8")
    assert [finding["heading"] for finding in verdict["findings"]] == ["Better", "Worse"]
    for finding in verdict["findings"]:
        before, after = losses(adapted, finding["subject"])
        gain = finding["gain"]
        assert gain["low"] < gain["mean"] == pytest.approx(before - after)
    assert str(adapted.parent) not in text


def test_extending_a_run_loses_no_kept_model_and_never_switches_its_task(
    adapting, world, tmp_path, command
):
    values = adapting | {"train_tokens": kit.STEP, "glue": TUNING | {"seeds": 1, "baseline": None}}
    run = kit.train(tmp_path / "run", **values, score_on=str(world / "task"))
    kept = run / "glue/models/task/model.safetensors"
    first = kept.read_bytes()
    pretrain.extend(run, train_data=world / "old.txt", train_tokens=kit.STEP)
    second = kept.read_bytes()
    assert first != second
    assert (run / "glue/earlier-models/task-stage-1/model.safetensors").read_bytes() == first

    other = shutil.copytree(world / "task", tmp_path / "other")
    more = write_language(tmp_path / "more.txt", NEW, 7)
    pretrain.extend(run, train_data=more, train_tokens=kit.STEP, score_on=str(other))
    assert kept.read_bytes() == second and (run / "glue/models/other").is_dir()
    status, _, err = command("predict", run, other / "dev.jsonl", "--to", tmp_path / "out.csv")
    assert status == 2 and "models/task" in err and "models/other" in err


def test_a_study_shows_the_trivial_guess(adapting, tmp_path, command):
    base = adapting | {"train_tokens": kit.STEP, "valid_data": adapting["valid_data"]["new"]}
    _, out = compared(command, tmp_path, base, {"only": {}}, seeds=[1])
    guess = kit.metrics(tmp_path / "study/only/seed-1")[-1]["metrics"]["mlm"]["baseline"]
    assert re.search(rf"^\(trivial guess\) +{guess:.3f}", out, re.MULTILINE)


def evaluated(command, *words):
    status, out, err = command("evaluate", *words, "--json")
    assert status == 0, err
    return json.loads(out)["models"]


def test_evaluate_agrees_with_a_runs_own_validation(adapted, world, command):
    models = [
        str(path)
        for path in (world / "start", adapted, adapted / "model", kit.checkpoints(adapted)[-1])
    ]
    own, named = (
        evaluated(command, *models),
        evaluated(command, *models, "--valid-data", world / "more-old.txt"),
    )
    for model, at in zip(models, (0, -1, -1, -1), strict=True):
        assert own[model] == {
            name: {"mlm": pytest.approx(losses(adapted, name)[at])} for name in ("new", "old")
        }
        assert named[model] == {"valid": own[model]["old"]}
    out = command("evaluate", *models[:2])[1]
    assert re.search(r"it's new .* -\d\.\d+ ± 0\.\d+, better .* \+\d\.\d+ ± 0\.\d+, worse", out)


def test_the_verdict_evaluate_and_a_study_all_describe_the_exported_blend(
    adapting, tmp_path, command
):
    base = adapting | {"valid_data": adapting["valid_data"]["new"], "blend_cost": 0.5}
    samples, _ = compared(command, tmp_path, base, {"a": {}, "b": {"masking": "word"}}, seeds=[1])
    run = tmp_path / "study/a/seed-1"
    _, trained, blend = losses(run, "valid")
    assert blend > trained + 0.01
    assert evaluated(command, run)[str(run)]["valid"]["mlm"] == pytest.approx(blend)
    rescored = evaluated(command, run / "model", "--batch-size", 32)[str(run / "model")]
    assert samples["a"]["mlm loss"] == [pytest.approx(rescored["valid"]["mlm"])]
    unblended = pretrain.export(kit.checkpoints(run)[-1], tmp_path / "trained")
    for model, loss in ((run / "model", blend), (unblended, trained)):
        assert f" to {loss:.3f} (" in (model / "README.md").read_text("utf-8")


def test_evaluate_agrees_with_stock_transformers_on_the_same_masks(
    adapted, world, command, monkeypatch
):
    seen, score = [], Engine.score
    monkeypatch.setattr(
        Engine, "score", lambda self, *work: (seen.extend(work[2]), score(self, *work))[1]
    )
    ours = evaluated(
        command, adapted, "--valid-data", world / "new.txt", "--eval-rows", 16, "--mask-rate", 0.3
    )
    stock, total, count = AutoModelForMaskedLM.from_pretrained(adapted / "model").eval(), 0, 0
    for batch in seen:
        labels = np.full(batch.ids.size, -100)
        labels[batch.reads[batch.targets["mlm"].reads[:, 0]]] = batch.targets["mlm"].labels[:, 0]
        for ids, owners, row in zip(
            batch.ids, batch.owners, labels.reshape(batch.ids.shape), strict=True
        ):
            for own in (owners == owner for owner in set(owners[row >= 0])):  # each example alone
                with torch.no_grad():
                    loss = stock(
                        torch.tensor(ids[own])[None], labels=torch.tensor(row[own])[None]
                    ).loss
                total, count = (
                    total + loss.item() * (row[own] >= 0).sum(),
                    count + (row[own] >= 0).sum(),
                )
    assert ours[str(adapted)]["valid"]["mlm"] == pytest.approx(total / count, rel=1e-5)
    assert 0.2 < count / (16 * 48) < 0.3


def test_evaluate_says_what_cannot_be_compared(world, tiny, documents, tmp_path, command):
    other = tiny | {
        "tokenizer": kit.save_tokenizer("bpe", documents, tmp_path / "bpe"),
        "train_tokens": kit.STEP,
    }
    models = [world / "start", world / "headless", kit.train(tmp_path / "run", **other)]
    text = ["--valid-data", world / "old.txt"]
    out = command("evaluate", *models, *text)[1]
    assert "headless has no trained MLM head" in out and "cannot be compared" in out
    assert not re.search(r", (better|worse|within)", out)
    assert evaluated(command, models[1], *text) == {str(models[1]): {"valid": {"mlm": None}}}
    only_text = kit.write_config(tmp_path / "text.yaml", valid_data=text[1])
    assert evaluated(command, models[0], "--config", only_text) == evaluated(
        command, models[0], *text
    )
    for words, named in (([], "--valid-data"), (["--valid-data", "absent.txt"], "absent.txt")):
        status, _, err = command("evaluate", models[0], *words)
        assert status == 2 and named in err


def compared(command, folder, base, variants, **more):
    study = kit.write_config(
        folder / "study.yaml", base=base, variants=variants, save=folder / "study", **more
    )
    status, out, err = command("compare", "--config", study)
    return (
        (json.loads((folder / "study/comparison.json").read_bytes())["samples"], out)
        if status == 0
        else (None, err)
    )


def test_equal_models_are_equal_whatever_they_validate_with(adapting, tmp_path, command):
    base = adapting | {
        "lr": 1e-9,
        "train_tokens": 2 * kit.STEP,
        "valid_data": adapting["valid_data"]["old"],
    }
    variants = {"token": {}, "word": {"masking": "word", "mask_rate": 0.5, "seq_length": 96}}
    samples, out = compared(command, tmp_path, base, variants, seeds=[1, 2])
    own = [losses(tmp_path / f"study/{name}/seed-1", "valid")[-1] for name in variants]
    assert abs(own[0] - own[1]) > 0.005
    assert samples["word"]["mlm loss"] == pytest.approx(samples["token"]["mlm loss"], abs=1e-5)
    assert samples[START]["mlm loss"] == pytest.approx(samples["token"]["mlm loss"], abs=1e-5)
    assert "word: within the noise on mlm loss" in out


def test_variants_may_train_on_different_text_that_none_is_scored_on(
    adapting, world, glue, tmp_path, command
):
    leak = tmp_path / "leak.txt"
    leak.write_text(
        (world / "new.txt").read_text("utf-8") + "\n" + (world / "more-old.txt").read_text("utf-8")
    )
    base = adapting | {"train_tokens": 8 * kit.STEP, "valid_data": str(leak)}
    variants = {name: {"train_data": str(world / f"{name}.txt")} for name in ("old", "new")}
    assert "Give valid_data" in compared(command, tmp_path, base | {"valid_data": []}, variants)[1]
    assert (
        "every document"
        in compared(command, tmp_path, base | {"valid_data": str(world / "new.txt")}, variants)[1]
    )
    assert not (tmp_path / "study").exists()

    samples, _ = compared(
        command, tmp_path, base, variants, seeds=[1], glue=glue | {"baseline": "start"}
    )
    models = {START: world / "start"} | {
        name: tmp_path / f"study/{name}/seed-1" for name in variants
    }
    unseen = evaluated(
        command, *models.values(), "--valid-data", world / "more-old.txt", "--batch-size", 32
    )
    for name, model in models.items():
        assert samples[name]["mlm loss"] == [pytest.approx(unseen[str(model)]["valid"]["mlm"])]
        assert samples[name]["mine score"]
    assert samples["new"]["mlm forgot"] == [
        pytest.approx(samples["new"]["mlm loss"][0] - samples[START]["mlm loss"][0])
    ]


def test_losses_under_different_tokenizers_share_no_column(tiny, documents, tmp_path, command):
    variants = {
        "pieces": {},
        "bytes": {"tokenizer": kit.save_tokenizer("bpe", documents, tmp_path / "bpe")},
    }
    samples, out = compared(
        command, tmp_path, tiny | {"train_tokens": kit.STEP}, variants, seeds=[1]
    )
    assert (
        samples["pieces"]
        and samples["bytes"]
        and not samples["pieces"].keys() & samples["bytes"].keys()
    )
    assert "cannot be compared" in " ".join(out.split())
