"""Settings from YAML, jiant-style files and flags."""

import logging
import subprocess
import sys

import pytest

from data_utils.support.errors import UserError
from glue_eval import load_settings
from glue_eval.config import PACKAGED
from mock_hub import MockHub


@pytest.fixture
def conf(tmp_path):
    def load(text, **overrides):
        (tmp_path / "my.conf").write_text(text, encoding="utf-8")
        return load_settings(tmp_path / "my.conf", **overrides)

    return load


@pytest.mark.parametrize("name", sorted(file.name for file in PACKAGED.iterdir()))
def test_a_packaged_config_loads_by_its_bare_name(name, caplog):
    caplog.set_level(logging.INFO, "glue_eval")
    assert load_settings(name).trains
    assert str(PACKAGED / name) in caplog.text
    assert "ignored" not in caplog.text


def test_overrides_beat_the_file_and_lists_may_be_text():
    settings = load_settings("glue", lr="1e-4,3e-4", tasks="SST-2,sts-b,sst", seeds=5)
    assert (settings.lr, settings.tasks, settings.seeds) == ([1e-4, 3e-4], ["sst2", "stsb"], [5])
    assert settings.optimizer == "bert_adam"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks": "mrcp"}, "unknown task 'mrcp'. Did you mean 'mrpc'"),
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"tasks": []}, "nothing to score"),
        ({"lr": 0}, "greater than 0"),
        ({"max_epochs": None}, "never end"),
        ({"max_epochs": 0, "transfer_from": "mnli"}, "needs training"),
        ({"extra_tasks": {"RTE": {"dev": "x"}}}, "rename the extra task"),
        ({"extra_tasks": {"../up": {"dev": "x"}}}, "rename the extra task"),
        ({"extra_tasks": ["a/ner", "b/ner"]}, "same name. Write name=PATH"),
        ({"extra_tasks": {"a": {"test": "x"}}}, "a file is required"),
        ({"task_settings": {"rte": {"seeds": 1}}}, "'seeds' cannot be set for rte alone"),
        ({"task_settings": {"rte": {"lr": 0}}}, "greater than 0"),
        ({"task_settings": {"rtee": {"lr": 1}}}, "unknown task 'rtee'"),
        (
            {"file_labels": {"mnli": "neutral,entailment"}},
            "should list entailment, neutral, contradiction",
        ),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        load_settings(**overrides)


def test_jiant_keys_are_honoured_and_the_rest_listed_once(conf, caplog):
    caplog.set_level(logging.INFO, "glue_eval")
    settings = conf(
        """include "defaults.conf"
        // include "not-this.conf"
        exp_name = "include url(this)", project_dir = ${NO_SUCH_VARIABLE}
        rte { classifier = mlp }
        target_tasks = "qqp,rte,sst,sts-b"
        pretrain_tasks = mnli, do_pretrain = 1
        max_seq_len = 256, batch_size = 24, max_epochs = -1
        lr = .00001, min_lr = 1e-7, dropout = 0.2
        lr_patience = 4, patience = 20, max_vals = 100, val_interval = ${max_vals}
        write_preds = "val,test", write_strict_glue_format = 1
        """
    )
    expected = {
        "tasks": ["qqp", "rte", "sst2", "stsb"],
        "transfer_from": ["mnli"],
        "max_seq_length": 256,
        "batch_size": [24],
        "max_epochs": None,
        "lr": [1e-5],
        "min_lr": 1e-7,
        "dropout": 0.2,
        "lr_patience": 4,
        "patience": 20,
        "max_vals": 100,
        "val_interval": 100,
        "optimizer": "bert_adam",
        "write_predictions": ["dev", "test"],
        "submission": True,
    }
    assert settings.model_dump(include=set(expected)) == expected
    assert caplog.text.count("ignored: exp_name, project_dir, rte.classifier\n") == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pretrain_tasks = mnli, do_pretrain = 0", {"transfer_from": []}),
        ("do_target_task_training = 0", {"max_epochs": 0}),
        (
            "pretrain_tasks = sst, do_pretrain = 1, do_target_task_training = 0",
            {"tasks": ["sst2"], "max_epochs": "auto"},
        ),
        ("write_preds = 0", {"write_predictions": []}),
        (
            "write_preds = test, write_strict_glue_format = 1, do_full_eval = 0",
            {"submission": False},
        ),
    ],
)
def test_jiant_switches(conf, text, expected):
    assert conf(text).model_dump(include=set(expected)) == expected


def test_jiants_adam_its_keys_for_target_tasks_and_its_blocks(conf):
    text = """optimizer = adam, lr = 2e-5, val_interval = 900, target_train_val_interval = 40
    target_tasks = "cola,sst,rte", pretrain_tasks = mnli, do_pretrain = 1
    cola { lr = 1e-4, val_interval = 10 }, sst_batch_size = 64
    """
    settings = conf(text)
    assert (settings.optimizer, settings.weight_decay) == ("adamw", 0)
    found = [
        (one.lr, one.batch_size, one.val_interval)
        for one in map(settings.of_task, ["cola", "sst2", "mnli"])
    ]
    assert found == [([1e-4], [32], 10), ([2e-5], [64], 40), ([2e-5], [32], 900)]
    assert conf(text, lr=0.5).of_task("cola").lr == [0.5]


@pytest.mark.parametrize(
    ("overrides", "own", "glue"),
    [
        ({"extra_tasks": {"a": {"dev": "x"}}}, ["a"], 9),
        ({"extra_tasks": {"a": {"dev": "x"}}, "baseline": "m"}, ["a"], 0),
        ({"extra_tasks": ["data/ner/", "b=data/other"]}, ["ner", "b"], 0),
        ({"extra_tasks": {"a": "data/ner"}, "tasks": "rte"}, ["a"], 1),
        ({"extra_tasks": "data/ner", "data_dir": "glue"}, ["ner"], 9),
    ],
)
def test_with_a_baseline_or_a_folder_glue_must_be_asked_for(overrides, own, glue):
    settings = load_settings(**overrides)
    assert (list(settings.extra_tasks), len(settings.tasks)) == (own, glue)


def test_the_users_own_defaults_come_before_ours(conf, tmp_path):
    (tmp_path / "defaults.conf").write_text(
        "batch_size = 7\nlr = 0.5\ndata_dir = ${NO_SUCH_VARIABLE}", encoding="utf-8"
    )
    settings = conf('include "defaults.conf"\nlr = 0.25', data_dir="here")
    assert (settings.batch_size, settings.lr, settings.optimizer) == ([7], [0.25], "adamw")
    with pytest.raises(UserError, match=r"data_dir uses \$\{NO_SUCH_VARIABLE\}"):
        conf('include "defaults.conf"')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('lr = 1\ninclude "gone.conf"', r"the included file .*gone\.conf does not exist"),
        ('include "my.conf"', "include itself"),
        ('include "defaults.conf"\nlr = 1\n}', r"my\.conf, line 3"),
        ("do_pretrain = maybe", "should be 0 or 1"),
        (
            "pretrain_tasks = sst, do_pretrain = 1, do_target_task_training = 0, target_tasks = "
            "rte",
            "nothing trains rte",
        ),
    ],
)
def test_a_bad_conf_is_named(conf, text, message):
    with pytest.raises(UserError, match=message):
        conf(text)


@pytest.mark.parametrize(
    "form",
    [
        'include "URL"',
        'include url("URL")',
        'a { INCLUDE required(url("URL")) }',
        'include // c\n "URL"',
    ],
)
def test_an_include_never_fetches(conf, tmp_path, form):
    with MockHub(tmp_path) as server, pytest.raises(UserError, match=r"only local files|as HOCON"):
        conf(form.replace("URL", f"{server.url}/x.conf"))
    assert server.requests == []


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--help"], 0),
        (["--tasks", "nope"], 2),
        (["--model", "m", "--save", "s", "--data-dir", "nowhere"], 2),
    ],
)
def test_help_and_mistakes_do_not_wait_for_heavy_imports(flags, status, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "glue_eval", *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "glue_eval.cli" in imported
    assert not imported & {"torch", "transformers", "sklearn", "scipy", "pretrain"}
    assert "Traceback" not in done.stderr
