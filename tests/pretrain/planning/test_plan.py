"""Schedules and the plan: published tables, and what holds for any tasks, budgets and steps."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from kit import CORPUS_TASKS
from pretrain.planning.loading import make_tasks
from pretrain.planning.plan import Plan
from pretrain.planning.resolving import resolve
from pretrain.planning.sharing import interleave

ONE_STEP = {"batch_size": 4, "seq_length": 25}  # 100 tokens


def plan(**values):
    """The steps of a run that has no model and no text."""
    settings = pretrain.load_settings(**ONE_STEP | values)
    _, spec = resolve(settings)
    return Plan(spec, make_tasks(settings))


def budgets(**values):
    stages = pretrain.plan(pretrain.load_settings(**ONE_STEP | values))["stages"]
    return [stage["tasks"] for stage in stages]


def test_continual_reproduces_ernies_table(command):
    tasks, step = ["cap", "tdr", "reorder", "sd"], 768 * 512
    shape = ["--batch-size", 768, "--seq-length", 512, "--train-tokens", 200_000 * step]
    status, out, _ = command(
        "plan", "--json", "--modes", ",".join(tasks), "--continual-learning", *shape
    )
    stages = json.loads(out)["stages"]
    thousands = [[stage["tasks"].get(task, 0) / step / 1000 for stage in stages] for task in tasks]
    assert status == 0
    assert thousands == [[20, 10, 10, 10], [0, 30, 10, 10], [0, 0, 40, 10], [0, 0, 0, 50]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, [{"cap+so": 6000}]),
        ({"alternating": True}, [{"cap": 3000, "so": 3000}]),
        ({"schedule": "sequential"}, [{"cap": 3000}, {"so": 3000}]),
        ({"incremental": True}, [{"cap": 3000}, {"cap+so": 3000}]),
        ({"incremental": True, "alternating": True}, [{"cap": 3000}, {"cap": 1500, "so": 1500}]),
        ({"incremental": True, "epochs": 3}, [{"cap": 6000}, {"cap+so": 6000}, {"cap+so": 6000}]),
        (
            {"schedule": "continual", "modes": "cap,sop,mlm"},
            [{"cap": 2000}, {"cap": 1000, "so": 3000}],
        ),
        ({"schedule": "continual", "modes": "mlm"}, [{"mlm": 6000}]),
        ({"alternating": True, "always_mlm": False}, [{"mlm": 2000, "cap": 2000, "so": 2000}]),
        ({"modes": None, "model_type": "qt"}, [{"rg": 6000}]),
        ({"modes": "rg,nsp,so,tf,fs"}, [{"rg+so+tf+fs": 3000, "nsp+tf": 3000}]),
        (
            {"add_tasks": "tf=400,nsp=600"},
            [{"cap+so": 6000}, {"cap+so": 100, "tf": 300}, {"cap+so": 100, "tf": 100, "nsp": 400}],
        ),
    ],
)
def test_named_schedules(values, expected):
    assert budgets(**{"modes": "mlm,cap,so", "train_tokens": 6000} | values) == expected


def test_mlm_joins_every_step_and_no_aux_keeps_only_its_loss():
    step = plan(modes="so", train_tokens=500, no_aux=True).step(3)
    assert (step.tasks, step.trained) == (("mlm", "so"), ("mlm",))
    assert plan(modes="so", train_tokens=500, always_mlm=False).step(3).tasks == ("so",)


def test_a_budget_too_small_to_run_is_named(command):
    status, out, err = command("plan", "--json", "--stages", "[{tasks: {so: 10, cap: 0, tf: 1M}}]")
    assert status == 0
    assert json.loads(out)["stages"][0]["tasks"] == {"so": 4096, "tf": 244 * 4096}
    assert "so has 10 tokens" in err and "cap has a budget of 0" in err


stages = st.lists(
    st.fixed_dictionaries(
        {
            "tasks": st.dictionaries(
                st.sampled_from(CORPUS_TASKS), st.integers(1, 20_000), min_size=1, max_size=6
            ),
            "batch_size": st.sampled_from([4, 6, 10]),
            "seq_length": st.integers(16, 70),
            "rewarm": st.booleans(),
        }
    ),
    min_size=1,
    max_size=4,
)


@given(stages, st.sampled_from(["linear", "cosine", "constant"]), st.floats(0, 1))
def test_walking_any_plan_meets_each_budget_within_a_step(stages, decay, warmup):
    made = plan(stages=stages, always_mlm=False, lr_decay_style=decay, warmup=warmup)
    steps = list(map(made.step, range(made.steps)))
    for given_stage, stage in zip(stages, made.stages, strict=True):
        size = given_stage["batch_size"] * given_stage["seq_length"]
        own, seen = [step.tasks[0] for step in steps if step.stage is stage], Counter()
        for done, task in enumerate(own, 1):
            seen[task] += 1
            assert abs(seen[task] - done * own.count(task) / len(own)) < 2  # spread evenly
        assert all(
            abs(seen[task] * size - budget) < size for task, budget in given_stage["tasks"].items()
        )
    assert steps[-1].tokens == sum(step.stage.step_tokens for step in steps)
    assert all(0 < step.lr <= 1e-4 for step in steps)


@given(
    st.lists(st.sampled_from(CORPUS_TASKS[1:]), min_size=1, unique=True),
    st.integers(40_000, 10**12),
)
def test_continual_gives_every_task_the_same_total(tasks, total):
    totals = sum(
        map(Counter, budgets(modes=tasks, schedule="continual", train_tokens=total)), Counter()
    )
    assert all(abs(totals[task] - total / len(tasks)) <= 100 for task in tasks)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9))
def test_interleave_hands_out_every_turn_once_and_in_order(counts):
    turns = [interleave(counts, position) for position in range(sum(counts))]
    assert [[n for which, n in turns if which == i] for i in range(len(counts))] == [
        list(range(c)) for c in counts
    ]


def test_the_learning_rate_follows_tokens_and_rewarms():
    stages = [{"tasks": {"mlm": 1000}}, {"tasks": {"mlm": 1000}, "batch_size": 20}]
    made = plan(
        stages=[*stages, {"tasks": {"mlm": 800}, "rewarm": True, "lr": 2}], lr=1, warmup=0.25
    )
    rates = [made.step(number).lr for number in range(made.steps)]
    assert rates[:12] == pytest.approx(
        [0.2, 0.4, 0.6, 0.8, 1, 1, 14 / 15, 13 / 15, 12 / 15, 11 / 15, 10 / 15, 5 / 15]
    )
    assert rates[12:] == pytest.approx([1, 2, 2, 10 / 6, 8 / 6, 1, 4 / 6, 2 / 6])


def test_corpora_get_their_weights_and_go_on_where_they_left_off():
    stages = [{"tasks": {"mlm": 1000}}, {"tasks": {"mlm": 500}, "train_data": ["b"]}]
    made = plan(stages=stages, train_data={"a": 3, "b": 1})
    places = [made.step(number).locate(row) for number in range(15) for row in range(4)]
    assert [position for source, position in places if source == "a"] == list(range(30))
    assert [position for source, position in places if source == "b"] == list(range(30))
