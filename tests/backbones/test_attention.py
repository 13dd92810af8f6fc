"""The unpadded path against the dense one: on the CPU's kernel, on stand-ins for flash
attention's, and on a GPU.
"""

import copy
import logging
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSequenceClassification

from backbones import attention, fast
from backbones.attention import recomputed, unpadded
from backbones.attention.check import Layers, find_fault
from backbones.backbone import make_backbone
from backbones.families import FAMILIES
from backbones.loading import save_model
from backbones.offsets import example_offsets
from pretrain import UserError

TAKE_IT = [name for name, family in FAMILIES.items() if not family.has_relative_positions]
CPU = torch.device("cpu")
LONG = {"rows": [(300, 2, 90)], "length": 400}  # so that `auto` wants the unpadded path on a CPU
needs_ampere = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0),
    reason="needs a GPU from Ampere on",
)


class StandIns:
    """Flash attention's two kernels by their formulas, on the CPU.

    `fault` names a way to get them wrong.
    """

    def __init__(self):
        self.fault, self.rates = None, []

    def weights(
        self,
        query,
        key,
        offsets,
        rate,
        seed,
        scale,
        window_size_left=None,
        window_size_right=None,
        **_,
    ):
        assert offsets.dtype == torch.int32 and query.ndim == 3 and query.stride(2) == 1
        generator = torch.Generator().manual_seed(seed)
        for start, end in pairwise(
            offsets[[0, -1]].tolist() if self.fault == "offsets" else offsets.tolist()
        ):
            scores = (
                torch.einsum("qhd,khd->hqk", query[start:end].float(), key[start:end].float())
                * scale
            )
            if window_size_left not in (None, -1):
                ahead = torch.arange(end - start) - torch.arange(end - start)[:, None]
                far = (ahead < -window_size_left) | (
                    ahead > window_size_right + (self.fault == "window")
                )
                scores = scores.masked_fill(far, -torch.inf)
            kept = (torch.rand(scores.shape, generator=generator) >= rate) / (
                1 if self.fault == "mean" else 1 - rate
            )
            yield slice(start, end), scores.softmax(-1), 1 if self.fault == "no dropout" else kept

    def forward(self, query, key, value, offsets, _, longest, __, rate, causal, debug, **options):
        assert not causal and offsets.diff().max() <= longest and offsets[-1] == len(query)
        self.rates.append(rate)
        seed = torch.randint(2**31, [2]) if rate else torch.zeros(2, dtype=torch.long)
        parts = self.weights(query, key, offsets, rate, int(seed[0]), **options)
        output = torch.cat(
            [torch.einsum("hqk,khd->qhd", p * kept, value[at].float()) for at, p, kept in parts]
        )
        return (
            output.to(query),
            torch.zeros(query.shape[1::-1]),
            seed,
            torch.zeros(0),
            torch.zeros(0),
        )

    def backward(self, upstream, query, key, value, output, lse, offsets, *others, **options):
        rate, seed = others[3], int(others[5].view(torch.long)[0]) + (self.fault == "draws")
        to_query, to_key, to_value = (torch.zeros(query.shape) for _ in range(3))
        for at, p, kept in self.weights(query, key, offsets, rate, seed, **options):
            to_value[at] = torch.einsum("hqk,qhd->khd", p * kept, upstream[at].float())
            to_p = torch.einsum("qhd,khd->hqk", upstream[at].float(), value[at].float()) * kept
            to_scores = p * (to_p - (p * to_p).sum(-1, keepdim=True)) * options["scale"]
            to_query[at] = torch.einsum("hqk,khd->qhd", to_scores, key[at].float())
            to_key[at] = torch.einsum("hqk,qhd->khd", to_scores, query[at].float())
        return (
            to_query.to(query),
            to_key.to(query) * (0.8 if self.fault == "gradient" else 1),
            to_value.to(query),
        )


@pytest.fixture
def flash_on_cpu(monkeypatch):
    monkeypatch.setitem(unpadded.KERNELS, "cpu", unpadded.flash)


@pytest.fixture
def stand_ins(flash_on_cpu):
    """Behind the real operators, so that their schemas and autograd's formula are used."""
    kernels, library = StandIns(), torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", kernels.forward, "CPU")
    library.impl("_flash_attention_backward", kernels.backward, "CPU")
    yield kernels
    library._destroy()


def assert_same_gradients(encoders, rows, **tolerance):
    ours, theirs = (rows.gradients(encoder, rows.logits(encoder)) for encoder in encoders)
    assert [encoder.attention for encoder in encoders] == ["unpadded", "dense"]
    torch.testing.assert_close(ours, theirs, **tolerance or {"atol": 1e-5, "rtol": 1e-4})


def test_offsets_count_padding_as_an_example_and_take_few_shapes():
    owners = np.array([[1, 1, 2, 0, 0], [1, 1, 1, 1, 1], [1, 2, 2, 2, 2]])
    assert example_offsets(owners).tolist() == [0, 2, 3, 5, 10, 11, 15, 15, 15]
    assert example_offsets(owners[1:2]).tolist() == [0, 5]


@pytest.mark.parametrize("name", TAKE_IT)
def test_the_cpu_kernel_gives_the_dense_loss_and_gradients(small, pack, on_both_paths, name):
    assert_same_gradients(on_both_paths(small(name)), pack())


@pytest.mark.parametrize("rate", [0, 1e-9])
def test_long_examples_and_any_window_give_the_dense_gradients(small, pack, on_both_paths, rate):
    assert_same_gradients(
        on_both_paths(small("modernbert", rate, local_attention=14)), pack([(600, 21)], 625)
    )


@pytest.mark.parametrize("path", ["dense", "unpadded"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, {}) for name in TAKE_IT),
        ("modernbert", {"num_hidden_layers": 4}),
    ],  # its last layer has no window
)
def test_few_reads_get_the_stock_outputs_and_gradients(
    small, pack, stock, tokenizer, tmp_path, name, values, path
):
    encoder = make_backbone(
        small(name, 1e-9, max_position_embeddings=610, **values), attention=path
    )
    save_model(encoder.model, tokenizer, tmp_path)
    rows, picked = (
        pack([(9, 1, 30), (5,), (600,)], 600),
        [30, 0, 0, 12, *range(50, 645, 7)],
    )  # none in the second row
    expected, rows.reads = rows.logits_alone(theirs := stock(tmp_path))[picked], rows.reads[picked]
    torch.testing.assert_close(logits := rows.logits(encoder), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        rows.gradients(encoder.model, logits),
        rows.gradients(theirs, expected),
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("path", ["dense", "unpadded"])
def test_only_the_read_tokens_attend_in_the_last_layer(small, pack, monkeypatch, path):
    encoder, rows, queries, attend = (
        make_backbone(small("bert"), attention=path),
        pack([(200,)]),
        [],
        attention.dense.attend,
    )
    rows.reads = rows.reads[::10]
    rows.logits(encoder)  # past the check
    monkeypatch.setattr(
        attention.dense,
        "attend",
        lambda *inputs: queries.append(inputs[0].shape[2]) or attend(*inputs),
    )
    rows.logits(encoder)
    assert queries == [200, 200, 20]


@pytest.mark.parametrize(
    "rate", [0, 1e-9]
)  # the public function, and the operator that has dropout
@pytest.mark.parametrize("name", TAKE_IT)
def test_flash_gives_the_dense_loss_and_gradients(
    small, pack, on_both_paths, stand_ins, name, rate
):
    assert_same_gradients(on_both_paths(small(name, rate)), pack())
    assert stand_ins.rates[-3:] == [rate] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", [unpadded.flash, unpadded.by_example])
def test_sound_kernels_pass_the_check_and_leave_the_random_state(stand_ins, kernel, dtype):
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert find_fault(kernel, Layers(4, 64, 0.1, 64), CPU, dtype) is None
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        *((fault, "outputs differ") for fault in ("offsets", "window")),
        ("gradient", "gradients differ"),
        *((fault, "dropout is wrong") for fault in ("no dropout", "mean", "draws")),
    ],
)
def test_a_wrong_kernel_is_caught_in_bf16(stand_ins, fault, message):
    stand_ins.fault = fault
    assert message in find_fault(unpadded.flash, Layers(2, 64, 0.1, 64), CPU, torch.bfloat16)


def test_auto_falls_back_with_one_warning_and_the_same_draws(
    small, pack, on_both_paths, stand_ins, caplog
):
    stand_ins.fault, rows = "gradient", pack(**LONG)
    auto, dense = on_both_paths(small("bert", 0.1), "auto")
    for _ in range(2):
        ours, theirs = (
            (torch.manual_seed(1), rows.logits(encoder))[1] for encoder in (auto, dense)
        )
        assert ours.equal(theirs) and auto.attention == "dense"
    (warning,) = [
        record.getMessage() for record in caplog.records if record.levelno == logging.WARNING
    ]
    assert "takes the dense path" in warning and "gradients differ" in warning


def test_a_missing_kernel_is_a_warning_or_if_asked_for_an_error(small, pack, flash_on_cpu, caplog):
    pack(**LONG).logits(encoder := make_backbone(small("bert")))
    assert encoder.attention == "dense" and "does not run here" in caplog.text
    with pytest.raises(UserError, match=r"does not run here(.|\n)*Leave attention out"):
        pack().logits(make_backbone(small("bert"), attention="unpadded"))


def test_on_a_cpu_auto_follows_the_row_and_relative_positions_stay_dense(small, pack, caplog):
    caplog.set_level(logging.INFO, "pretrain")
    bert, mpnet = make_backbone(small("bert")), make_backbone(small("mpnet"))
    for rows, expected in ((pack([(9, 5)], 16), "dense"), (pack(**LONG), "unpadded")):
        rows.logits(bert), rows.logits(mpnet)
        assert (bert.attention, mpnet.attention) == (expected, "dense")
    assert "Attention: unpadded" in caplog.text
    with pytest.raises(UserError, match="deberta-v2 adds relative positions"):
        make_backbone(small("deberta-v2"), attention="unpadded")


@pytest.mark.parametrize("rate", [0, 0.1])
def test_what_the_cpu_keeps_for_backward_is_linear_in_the_row(small, pack, rate):
    def kept(path, length):
        encoder = make_backbone(small("modernbert", rate), attention=path)
        pack([(9,)], 16).logits(encoder)  # past the check
        return pack([(length,)], length).kept_bytes(encoder)

    assert kept("unpadded", 1280) < 2.02 * kept("unpadded", 640)
    assert kept("dense", 1280) > 2.5 * kept("dense", 640)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("rate", [0, 0.3])
def test_recomputed_attention_equals_autograd_with_the_same_draws(dtype, tolerance, rate):
    *inputs, upstream = torch.randn(4, 2, 700, 16, generator=torch.Generator().manual_seed(0)).to(
        dtype
    )

    def plainly(query, key, value, rate, scale):
        weights = (query.float() @ key.float().mT * scale).softmax(2)
        tiles = [tile for head in weights for tile in head.split(recomputed.QUERIES_AT_ONCE)]
        return (
            torch.cat([fast.dropout(tile, rate) for tile in tiles]).view_as(weights) @ value.float()
        )

    def results(attend):
        torch.manual_seed(0)
        output = attend(*(leaves := [each.clone().requires_grad_() for each in inputs]), rate, 0.25)
        torch.rand(1)  # as later layers would
        before, gradients = (
            torch.get_rng_state(),
            torch.autograd.grad(output, leaves, upstream.to(output)),
        )
        assert torch.get_rng_state().equal(before)
        return [each.float() for each in (output, *gradients)]

    for ours, theirs in zip(results(recomputed.attend), results(plainly), strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.seen.add(operator)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_given_offsets_the_flash_path_reads_nothing_back(small, pack, stand_ins, monkeypatch, name):
    encoder, rows = make_backbone(small(name, 1e-9), attention="unpadded"), pack()
    offsets = torch.from_numpy(example_offsets(rows.owners.numpy()))
    expected, rows.owners = rows.logits(encoder), torch.zeros_like(rows.owners)
    monkeypatch.setattr("backbones.fast.bulk_suits", lambda _: False)  # as on a GPU
    with Operators() as operators:
        logits = rows.logits(encoder, offsets=offsets)
    torch.testing.assert_close(logits, expected)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert torch.ops.aten._flash_attention_forward.default in operators.seen
    assert not [operator for operator in operators.seen if waits.intersection(operator.tags)]


@pytest.mark.parametrize(
    ("name", "values"),
    [("bert", {}), ("distilbert", {}), ("modernbert", {"classifier_pooling": "mean"})],
)
def test_a_classifier_on_padded_rows_equals_the_stock_one(small, pack, stand_ins, name, values):
    config, rows = small(name, initializer_range=0.2, **values).config, pack([(200,), (1,), (140,)])
    theirs = AutoModelForSequenceClassification.from_config(
        config, attn_implementation="eager"
    ).eval()
    attention.install(ours := copy.deepcopy(theirs), "unpadded")
    results = [
        model(input_ids=rows.ids, attention_mask=rows.owners).logits for model in (ours, theirs)
    ]
    assert len(stand_ins.rates) > 3
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(one.sum(), model.parameters())
        for one, model in zip(results, (ours, theirs), strict=True)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("rate", [0, 1e-9])
def test_compiled_layers_settle_on_the_flash_path(small, pack, stand_ins, on_both_paths, rate):
    graphs, (encoder, dense) = [], on_both_paths(small("modernbert", rate))

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in encoder.model.base_model.layers:
        layer.compile(backend=count, fullgraph=True)
    for lengths in [(100, 60), (20, 15, 9, 8, 7), (200,)]:
        rows = pack([lengths])
        torch.testing.assert_close(rows.logits(encoder), rows.logits(dense), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 2  # the global first layer, and the two with a window


@pytest.mark.gpu
@needs_ampere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [32, 64])
def test_real_flash_attention_passes_the_check(dtype, width):
    before = torch.cuda.get_rng_state()
    assert (
        find_fault(unpadded.flash, Layers(12, width, 0.1, 64), torch.device("cuda", 0), dtype)
        is None
    )
    assert torch.cuda.get_rng_state().equal(before)


@pytest.mark.gpu
@needs_ampere
@pytest.mark.parametrize("rate", [0, 1e-9])
@pytest.mark.parametrize("name", TAKE_IT)
def test_real_flash_attention_gives_the_dense_gradients_with_no_wait(
    small, pack, on_both_paths, name, rate
):
    (auto, dense), rows = on_both_paths(small(name, rate).cuda(), "auto"), pack(device="cuda")
    offsets = torch.from_numpy(example_offsets(rows.owners.cpu().numpy())).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        rows.logits(auto)  # the check waits, once
        torch.cuda.set_sync_debug_mode("error")
        try:
            logits = rows.logits(auto, offsets=offsets)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    results = rows.gradients(auto, logits), rows.gradients(dense, rows.logits(dense))
    ours, theirs = (
        torch.cat([each.flatten() for key, each in one.items() if key != "loss"]) for one in results
    )
    assert auto.attention == "unpadded" and (ours - theirs).norm() < 0.1 * theirs.norm()
