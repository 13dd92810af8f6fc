"""What a validation scores, under which name, and how far its noise can be trusted."""

import json

import numpy as np
import pytest

import kit
from pretrain.training.validation import Validator
from pretrain.verdict.measures import Measure


def validated(**values):
    rig = kit.Rig.of(**values)
    validator = Validator.of_plan(rig.plan, rig.data, rig.engine(), rig.settings.eval_rows)
    return validator.run(with_test=True)


@pytest.mark.parametrize("split", ["1", "70,15,15"])
def test_a_labelled_task_is_scored_once_under_its_own_name(tiny, tmp_path, split):
    for name in ("train", "valid"):
        rows = [
            json.dumps({"text": f"d{n} {kit.WORDS[n % 2]}", "label": "ab"[n % 2]})
            for n in range(20)
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    files = {"data": str(tmp_path / "train.jsonl"), "valid_data": str(tmp_path / "valid.jsonl")}
    found = validated(**tiny | {"split": split}, modes="mlm,mine", labelled_tasks={"mine": files})
    assert [(one.split, one.name, list(one.metrics)) for one in found if "mine" in one.losses] == [
        ("valid", "mine", ["mine"])
    ]
    assert sum("mlm" in one.metrics for one in found) == (0 if split == "1" else 2)


def test_a_moving_mask_rate_is_validated_at_its_last(tiny):
    moving, fixed = (
        validated(**tiny, mask_rate=0.4, final_mask_rate=0.1),
        validated(**tiny, mask_rate=0.1),
    )
    assert moving == fixed != validated(**tiny, mask_rate=0.4)


def test_the_parts_do_not_depend_on_the_micro_batches(tiny):
    values = tiny | {"modes": "mlm,cap,rg", "eval_rows": 48}
    (whole,), (cut,) = validated(**values), validated(**values, micro_batch_size=3)
    assert cut.losses == pytest.approx(whole.losses, rel=1e-5)
    for task in ("mlm", "cap"):  # an untrained rg has ties, which rounding settles
        assert len(set(whole.metrics[task]["jackknife"])) > 1
        assert cut.metrics[task]["jackknife"] == pytest.approx(
            whole.metrics[task]["jackknife"], abs=1e-5
        )


def test_equally_good_models_differ_beyond_the_noise_one_time_in_twenty():
    rng, signs = np.random.default_rng(0), []
    for _ in range(1000):
        counts, hardness = rng.integers(200, 400, 16), rng.normal(4, 0.5, 16)
        pair = []
        for sums in rng.normal(hardness * counts, np.sqrt(counts), (2, 16)):
            rests = (sums.sum() - sums) / (counts.sum() - counts)
            fields = {"metric": "loss", "baseline": 7, "lower_is_better": True, "note": ""}
            pair.append(
                Measure(value=sums.sum() / counts.sum(), jackknife=rests.tolist(), **fields)
            )
        signs.append(pair[1].gain_over(pair[0]).verdict != "unclear")
    assert 0.03 < np.mean(signs) < 0.07
