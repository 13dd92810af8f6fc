"""No model brings code with it, and any rank can save one."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from backbones.configs import read_config
from backbones.loading import load_model, save_model
from pretrain import UserError

ROOT = Path(__file__).parents[2]


def folder_with(folder, model, tokenizer, **changes):
    save_model(model, tokenizer, folder)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | changes), encoding="utf-8")
    return folder


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize("attention", ["flash_attention_2", "someone/some-kernel"])
def test_a_loaded_model_asks_for_no_kernels(small, tokenizer, tmp_path, key, attention):
    folder = folder_with(tmp_path, small("modernbert"), tokenizer, **{key: attention})
    model = load_model(folder, read_config(folder))
    assert not model.use_kernels
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"model_type": "yoso"}, "yoso"),
    ],
)
def test_a_model_that_needs_downloaded_code_is_refused(small, tokenizer, tmp_path, changes, word):
    folder = folder_with(tmp_path, small("bert"), tokenizer, **changes)
    with pytest.raises(UserError, match=word):
        load_model(folder, read_config(folder))


def test_no_other_source_file_makes_a_model():
    call = re.compile(r"(?<!okenizer)\.(from_pretrained|from_config)\(")
    packages = ("backbones", "pretrain", "evaluate", "data_utils")
    files = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    callers = [file.name for file in files if call.search(file.read_text(encoding="utf-8"))]
    assert callers == ["pretrained.py"]


def test_rank_1_writes_a_whole_model(small, stock, tokenizer, tmp_path):
    model = small("roberta")
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        save_model(model, tokenizer, tmp_path)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(stock(tmp_path).state_dict(), model.state_dict(), atol=0, rtol=0)
