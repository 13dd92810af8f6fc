"""The inference loop on a pretend GPU, and what a library call does to its host process."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import pretrain
from backbones.model_folder import ModelFolder
from backbones.reranker import Reranker
from pretend_gpu import H100, pretend_gpu

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "cat", "dog", "sat", "ran"]
RNG = random.Random(0)
TEXTS = [" ".join(RNG.choices(WORDS[5:], k=RNG.randint(1, 120))) for _ in range(600)]


def save_model(folder, family, head="", **options):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(WORDS),
        num_hidden_layers=1,
        pad_token_id=1,
        initializer_range=0.3,
        **sizes | options,
    )
    torch.manual_seed(0)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=dict(map(reversed, enumerate(WORDS)))).save_pretrained(folder)
    if not head:
        modules = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
        (folder / "modules.json").write_text(json.dumps(modules), encoding="utf-8")
    return folder


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_encoding_on_a_gpu_meets_few_shapes_and_rarely_waits(tmp_path, monkeypatch, family):
    monkeypatch.setattr("backbones.inference.GPU_BATCH_TOKENS", 1024)
    folder = save_model(tmp_path, family)
    expected = [row["embedding"] for row in pretrain.load_predictor(folder, device="cpu")(TEXTS)]
    shapes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == len(WORDS):
            shapes.append(inputs[0].shape)

    with pretend_gpu(H100) as gpu:
        predictor = pretrain.load_predictor(folder, device="cuda")
        predictor(TEXTS[:1])  # The first call tries the attention kernel.
        gpu.waits.clear()
        gpu.calls.clear()
        with torch.nn.modules.module.register_module_forward_pre_hook(record):
            found = [row["embedding"] for row in predictor(TEXTS)]
        # MPNet keeps transformers' attention, which reads the mask of each batch.
        assert sum(gpu.waits.values()) <= 1 + len(shapes) * (family == "mpnet"), gpu.waits
        assert not gpu.calls["scaled_dot_product_attention"]
    assert len(shapes) > 30 and len(set(shapes)) <= 7
    np.testing.assert_allclose(found, expected, atol=0.1)


def test_a_cross_encoder_gives_stock_scores_and_waits_once_on_a_gpu(tmp_path):
    folder = save_model(tmp_path, "bert", "ForSequenceClassification", num_labels=1)
    queries, passages = TEXTS[:50], TEXTS[50:100]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        queries, passages, padding=True, return_tensors="pt"
    )
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = stock(**inputs).logits[:, 0].detach()
    pairs = list(zip(queries, passages, strict=True))
    on_cpu = Reranker(ModelFolder.open(folder), torch.device("cpu")).score(pairs)
    np.testing.assert_allclose(on_cpu, expected, atol=1e-4)

    with pretend_gpu(H100) as gpu:
        reranker = Reranker(ModelFolder.open(folder), H100.device)
        reranker.score(pairs[:1])
        gpu.waits.clear()
        on_gpu = reranker.score(pairs)
        assert sum(gpu.waits.values()) == 1, gpu.waits
    assert 1e-4 < abs(on_gpu - on_cpu).max() < 0.2  # It ran in bf16.


def test_a_text_of_invisible_characters_gets_no_answer(tmp_path):
    predictor = pretrain.load_predictor(save_model(tmp_path, "bert", "ForSequenceClassification"))
    answers = predictor(["\u200b", " \ufeff\u00ad", "\u200bcat"])
    assert answers[:2] == [{}, {}] and "prediction" in answers[2]


HOST = """
import ctypes, sys
import pretrain
from backbones.model_folder import ModelFolder

model = ModelFolder.open(sys.argv[1], for_prediction=True)
assert model.kind == "classifier" and model.digest and "torch" not in sys.modules

def resident_pages():
    return int(open("/proc/self/statm").read().split()[1])

pretrain.load_predictor(model.path)(["cat sat"])
before = resident_pages()
block = b"x" * 2**28
del block
print(resident_pages() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_host_that_predicts_still_returns_its_freed_memory(tmp_path):
    folder = save_model(tmp_path, "bert", "ForSequenceClassification")
    host = subprocess.run([sys.executable, "-c", HOST, folder], capture_output=True, text=True)
    assert host.returncode == 0, host.stderr
    assert int(host.stdout) < 2**28 / 4096 / 10
