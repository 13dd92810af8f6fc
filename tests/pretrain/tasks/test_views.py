"""Tasks on groups of examples and their pooled vectors, frozen models, and files for the export."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import kit
import pretrain
from backbones.loading import save_model
from kit import Rig
from pretrain.tasks import REGISTRY
from pretrain.tasks.groups import GroupHead
from pretrain.tasks.pairs import EmbeddingTask

PLAIN = {"hidden_dropout": 0, "attention_dropout": 0, "clip_grad": 0, "always_mlm": False}
PROMPT = [7, 8]


def info_nce(vectors, keys, filled):
    """Each first view picks its second among all those of other documents."""
    own = torch.arange(len(keys), device=keys.device)
    allowed = ((keys[:, None] != keys) & filled) | (own[:, None] == own)
    logits = (vectors[:, 0] @ vectors[:, 1].T).masked_fill(~allowed, -torch.inf)
    return F.cross_entropy(logits, own, reduction="none") * filled


class Ranker(GroupHead):
    def compare(self, table):
        losses = info_nce(table.vectors, table.labels[:, 1], table.labels[:, 0] == 1)
        return losses, losses.detach()


@pytest.fixture
def two_spans(tiny):
    before = dict(REGISTRY)

    class TwoSpans(EmbeddingTask):
        name = "two_spans"
        groups_per_row = 3
        pooling = "mean"

        def views(self, source, rng):
            spans = source.sampler.consecutive(source.anchor, [4, 5 + source.sampler.choose(8)])
            views = [source.example([span], PROMPT) for span in spans]
            return views if sum(map(len, views)) <= min(source.rooms) else []

        def head(self, encoder):
            return Ranker(self.rows_per_group, self.groups_per_row)

        def score(self, outcome):
            return pretrain.Score("loss", outcome.loss, 9.0, lower_is_better=True)

        def on_export(self, folder):
            modules = [{"path": ""}, {"path": "pool"}]
            (folder / "modules.json").write_text(json.dumps(modules))
            (folder / "pool").mkdir()
            (folder / "pool" / "config.json").write_text(json.dumps({"pooling_mode": self.pooling}))
            (folder / "note.txt").write_text("from the task")

    yield TwoSpans, tiny | PLAIN | {"modes": "two_spans"}
    REGISTRY.clear()
    REGISTRY.update(before)


@pytest.mark.parametrize(
    ("pooling", "rows_per_group", "micro_batch_size"),
    [("mean", 1, None), ("mean", 1, 3), ("cls", 2, 2)],
)
def test_every_group_of_the_step_is_a_negative_as_in_one_stock_batch(
    two_spans, tmp_path, pooling, rows_per_group, micro_batch_size
):
    task, values = two_spans
    task.pooling, task.rows_per_group = pooling, rows_per_group
    rig = Rig.of(**values, micro_batch_size=micro_batch_size)
    engine = rig.engine()
    model = engine.model.encoder.model
    save_model(model, rig.data.tokenizer, tmp_path)
    stock = transformers.AutoModel.from_pretrained(tmp_path)
    result = engine.gradients(*rig.work(0))

    examples = sorted(rig.examples(1), key=lambda example: (example.group, example.view))
    assert all(example.ids[1:3].tolist() == PROMPT for example in examples)
    states = [stock(torch.tensor(example.ids)[None])[0][0] for example in examples]
    vectors = torch.stack([each[0] if pooling == "cls" else each.mean(0) for each in states])
    keys = torch.tensor([example.segments[0].document.key % 2**63 for example in examples[::2]])
    loss = info_nce(vectors.unflatten(0, (-1, 2)), keys, torch.ones(len(keys), dtype=bool)).mean()
    loss.backward()

    assert result.targets == {"two_spans": len(keys)} and len(keys) > 8
    assert result.losses["two_spans"] / len(keys) == pytest.approx(loss.item(), rel=1e-5)
    for ours, theirs in zip(
        model.bert.encoder.parameters(), stock.encoder.parameters(), strict=True
    ):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_a_tasks_files_reach_an_export_that_is_made_without_the_task(two_spans, tmp_path):
    run = kit.train(tmp_path / "run", **two_spans[1], train_tokens=kit.STEP)
    del REGISTRY["two_spans"]
    for folder in (run / "model", pretrain.export(run, tmp_path / "out")):
        assert (folder / "note.txt").read_text() == "from the task"
        assert "side_files" not in json.loads((folder / "config.json").read_bytes())


def test_pooled_groups_make_a_gpu_wait_for_nothing(two_spans, h100):
    rig = Rig.of(**two_spans[1], micro_batch_size=4)
    engine = rig.engine()
    engine.train(*rig.work(0))
    h100.waits.clear()
    result = engine.train(*rig.work(1))
    assert not h100.waits and not result.not_finite
