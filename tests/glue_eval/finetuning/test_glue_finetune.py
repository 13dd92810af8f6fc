"""The loop against stock transformers and plain formulas, and loading models."""

import copy
import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from backbones.encoding.rows import Tokenization, encode_texts, training_batches
from backbones.kinds import kind_of
from data_utils.support.errors import UserError
from glue_eval.config import Training
from glue_eval.finetuning.embeddings import only_used_rows
from glue_eval.finetuning.loop import finetune, predict
from glue_eval.finetuning.models import ModelUnderTest
from glue_eval.tasks import TASKS

PAIRS = [
    ("red cat", "the dog sat here"),
    ("green", "a"),
    ("blue dog ran there " * 20, "cat"),
    ("a cat", ""),
]
LABELS = [0, 1, 1, 0]
RTE = kind_of(TASKS["rte"])
FAMILIES = {
    "bert": {"num_hidden_layers": 2},
    "roberta": {"type_vocab_size": 1},
    "distilbert": {},
    "electra": {"embedding_size": 16},
    "modernbert": {"num_hidden_layers": 2, "local_attention": 4},
}


def start(folder):
    encoder = ModelUnderTest(folder, 128)
    torch.manual_seed(0)
    return encoder, encoder.for_task(RTE, dropout=0.0)


def train(encoder, model, validate=None, lr=1e-2, **settings):
    settings = Training(**{"precision": "fp32", "warmup": 0} | settings)
    return finetune(
        model,
        RTE,
        encode_texts(PAIRS, encoder.tokenization),
        LABELS,
        settings,
        lr=lr,
        batch_size=4,
        seed=0,
        validate=validate,
    )


def stock_twin(encoder, model):
    """The same weights in an untouched transformers model, and its inputs."""
    config = copy.deepcopy(model.config)
    stock = transformers.AutoModelForSequenceClassification.from_config(
        config, attn_implementation="eager"
    ).eval()
    stock.load_state_dict(model.state_dict())
    options = {
        "padding": True,
        "truncation": True,
        "max_length": encoder.tokenization.max_length,
        "return_tensors": "pt",
    }
    segments = config.model_type in ("bert", "electra")
    return stock, encoder.tokenization.tokenizer(
        *map(list, zip(*PAIRS, strict=True)), return_token_type_ids=segments, **options
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_equal_stock_transformers(make_model, family):
    encoder, model = start(make_model(family, **FAMILIES[family]))
    assert encoder.tokenization.max_length == (30 if family == "roberta" else 32)
    stock, inputs = stock_twin(encoder, model)
    expected, examples = stock(**inputs).logits, encode_texts(PAIRS, encoder.tokenization)
    np.testing.assert_allclose(
        predict(model, examples, Training(micro_batch_size=3)), expected.detach(), atol=1e-5
    )
    expected.sum().backward()
    batch = {name: torch.tensor(one).long() for name, one in examples.batch(np.arange(4)).items()}
    model.train()(**batch).logits.sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "micro_batch_size"), [("adamw", None), ("bert_adam", None), ("bert_adam", 3)]
)
def test_training_follows_the_optimisers_formula(toy_model, optimizer, micro_batch_size):
    encoder, model = start(toy_model)
    stock, inputs = stock_twin(encoder, model)
    options = {
        "warmup": 0.5,
        "weight_decay": 0.5,
        "clip_grad": 0.1,
        "micro_batch_size": micro_batch_size,
    }
    with only_used_rows(model, inputs["input_ids"].numpy().ravel()):
        assert len(model.get_input_embeddings().weight) < model.config.vocab_size
        train(encoder, model, max_epochs=4, optimizer=optimizer, **options)

    moments = dict.fromkeys(stock.parameters(), (0, 0))
    for step, lr in enumerate([0.005, 0.01, 0.01, 0.005], 1):
        stock.zero_grad()
        stock(**inputs, labels=torch.tensor(LABELS)).loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.1)
        for weight, (m, v) in moments.items():
            moments[weight] = m, v = 0.9 * m + 0.1 * weight.grad, 0.999 * v + 0.001 * weight.grad**2
            corrected = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
            update = corrected if optimizer == "adamw" else m / (v.sqrt() + 1e-6)
            weight.data -= lr * (update + 0.5 * weight.data * (weight.ndim > 1))
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if "key.bias" not in name:  # its gradient is rounding noise, which Adam scales up
            torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def test_an_epoch_holds_each_row_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(5, 128, 1001)
    grouped, mixed = (
        list(islice(training_batches(lengths, 10, 1, group), 202)) for group in (True, False)
    )
    for epoch in (grouped[:101], grouped[101:], mixed[:101]):
        assert sorted(np.concatenate(epoch)) == list(range(1001))
    assert {frozenset(rows) for rows in grouped[:101]} != {
        frozenset(rows) for rows in grouped[101:]
    }
    padded = [
        sum(len(rows) * lengths[rows].max() for rows in batches[:101])
        for batches in (grouped, mixed)
    ]
    assert padded[0] < 1.05 * lengths.sum() < 1.5 * lengths.sum() < padded[1]


def test_early_stopping_goes_back_to_the_best_weights(toy_model):
    encoder, model = start(toy_model)
    scores, weights = iter([0.5, 0.7, None, 0.7, 0.9]), []

    def validate():
        weights.append(model.classifier.weight.detach().clone())
        return next(scores), None

    progress = train(encoder, model, validate, max_epochs=20, val_interval=2, patience=1)
    assert (progress.steps, progress.kept_step, progress.stopped_by) == (8, 4, "patience")
    assert torch.equal(model.classifier.weight, weights[1])
    assert not torch.equal(weights[1], weights[-1])


def test_a_plateau_halves_the_rate_until_min_lr(toy_model):
    progress = train(
        *start(toy_model), lambda: (0.5, None), max_epochs=20, lr_patience=1, min_lr=0.003
    )
    assert [one["lr"] for one in progress.validations] == [0.01, 0.01, 0.01, 0.005, 0.005]
    assert progress.stopped_by == "min_lr"


def test_an_open_ended_run_lasts_while_the_score_or_the_loss_improves(toy_model):
    curve = [(0.5, 1.0), (0.5, 0.9), (0.5, 0.8), (0.5, 0.7), (0.8, 0.8), (0.801, 0.69)]
    points = iter([*curve, (0.7, 0.9), (0.7, 0.9), (0.9, 0.1)])
    progress = train(*start(toy_model), lambda: next(points), val_interval=2)
    assert (progress.steps, progress.kept_step, progress.stopped_by) == (16, 12, "patience")


def test_an_open_ended_run_waits_out_a_plateau_and_lets_the_loss_settle_a_tie(toy_model):
    points = iter([*[(0.5, 0.7)] * 6, (0.9, 0.3), (0.9, 0.2), *[(0.9, 0.25)] * 3])
    progress = train(*start(toy_model), lambda: next(points), val_interval=1)
    assert (progress.steps, progress.kept_step) == (11, 8)


def test_an_open_ended_run_keeps_an_average_and_validating_it_leaves_training_alone(toy_model):
    def weights_before_each_step(interval, validations):
        encoder, model = start(toy_model)
        weights = []
        model.classifier.bias.register_hook(
            lambda _: weights.append(model.classifier.weight.detach().clone())
        )
        train(encoder, model, lambda: (0.5, 1), val_interval=interval, max_vals=validations)
        return torch.stack(weights), model.classifier.weight

    validated, kept = weights_before_each_step(4, 2)
    assert torch.equal(validated, weights_before_each_step(8, 1)[0])
    torch.testing.assert_close(kept, validated[1:5].mean(0))


def test_max_vals_bounds_the_run(toy_model):
    assert train(*start(toy_model), max_epochs=None, max_vals=3, val_interval=2).steps == 6


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [10, 11])
def test_pairs_are_cut_as_the_library_cuts_them_but_not_by_it(toy_model, side, max_length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy_model, truncation_side=side)
    words = ["red", "green", "blue", "the", "a", "cat", "dog", "sat", "ran", "here", "there"] * 2
    pairs = [(" ".join(words[:a]), " ".join(words[::-1][:b])) for a in range(14) for b in range(14)]
    ours = encode_texts(pairs, Tokenization(tokenizer, max_length, 32, segments=True))
    assert (
        tokenizer.backend_tokenizer.truncation is None
    )  # whose cost is the product of the two lengths
    theirs = tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True, max_length=max_length)
    for name, values in ours.fields.items():
        assert [row.tolist() for row in np.split(values, ours.starts[1:])] == theirs[name]


def test_a_step_reads_nothing_back_from_the_device(toy_model):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*arguments, **options or {})

    counts = []
    for steps in (2, 12):
        started = start(toy_model)
        with Reads() as reads:
            train(*started, max_epochs=steps, val_interval=100)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


def test_a_diverged_trial_keeps_the_weights_of_its_last_sound_step(toy_model):
    encoder, model = start(toy_model)
    weights = []

    def spoil_the_third(gradient):
        weights.append(model.classifier.weight.detach().clone())
        return gradient * (torch.nan if len(weights) == 3 else 1)

    model.classifier.bias.register_hook(spoil_the_third)
    progress = train(encoder, model, max_epochs=8, val_interval=6)
    assert (progress.steps, progress.stopped_by) == (2, "divergence")
    assert torch.equal(model.classifier.weight, weights[2])
    assert not torch.equal(weights[1], weights[2])


def test_an_output_layer_for_another_task_is_not_reused(make_model):
    folder = make_model(head="SequenceClassification", seed=5)
    stored, (_, model) = load_file(folder / "model.safetensors"), start(folder)
    assert torch.equal(model.bert.pooler.dense.weight, stored["bert.pooler.dense.weight"])
    assert not torch.equal(model.classifier.weight, stored["classifier.weight"])


def test_control_tokens_typed_in_the_text_are_text(toy_model):
    ids = encode_texts([("cat [SEP] dog",)], ModelUnderTest(toy_model, 32).tokenization).fields[
        "input_ids"
    ]
    assert list(ids).count(3) == 1


def test_a_bare_cased_vocabulary_keeps_its_case(toy_model, tmp_path):
    folder = shutil.copytree(
        toy_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    (folder / "vocab.txt").write_text(
        "[UNK]\n[PAD]\n[CLS]\n[SEP]\n[MASK]\ncat\nCat\n", encoding="utf-8"
    )
    assert list(
        encode_texts([("cat Cat",)], ModelUnderTest(folder, 32).tokenization).fields["input_ids"]
    ) == [2, 5, 6, 3]


def lose_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["bert.encoder.layer.0.output.dense.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def change_the_config(folder):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(
        json.dumps(config | {"intermediate_size": 64}), encoding="utf-8"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lose_a_tensor, r"missing .* bert\.encoder\.layer\.0\.output\.dense\.weight"),
        (change_the_config, "another shape"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut off"), "cannot be loaded"),
        (
            lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
            "holds no tokenizer",
        ),
    ],
)
def test_a_damaged_model_is_refused(toy_model, tmp_path, damage, message):
    damage(folder := shutil.copytree(toy_model, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        ModelUnderTest(folder, 32)
