"""A run recognises its starting model by all of its bytes, and by an earlier release's digest."""

import pytest
import torch
import transformers

import kit
import pretrain
import released


def flip_a_bit(file, share):
    content = bytearray(file.read_bytes())
    content[int(share * len(content))] ^= 1
    file.write_bytes(content)


def test_one_changed_bit_anywhere_in_the_start_is_noticed(text, tmp_path):
    start = tmp_path / "start"
    tokenizer = transformers.AutoTokenizer.from_pretrained(text["tokenizer"])
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=40_000, **sizes
    )
    torch.manual_seed(0)
    transformers.BertForMaskedLM(config).save_pretrained(start)
    tokenizer.save_pretrained(start)
    shape = {key: kit.TINY[key] for key in ("batch_size", "seq_length", "eval_rows", "split")}
    corpus = {key: text[key] for key in ("train_data", "presplit_sentences")}
    run = kit.train(tmp_path / "run", **shape, **corpus, init=str(start), train_tokens=kit.STEP)

    (start / "README.md").write_text("A card is not part of the model.", encoding="utf-8")
    assert pretrain.export(run, tmp_path / "half", blend=0.5).is_dir()
    flip_a_bit(start / "model.safetensors", 0.35)  # The file has 5 MB.
    with pytest.raises(pretrain.UserError, match="has changed"):
        pretrain.export(run, tmp_path / "other", blend=0.5)


def test_a_released_run_still_recognises_its_start(tmp_path, monkeypatch):
    folder = released.unpack("release-3", tmp_path, monkeypatch)
    assert pretrain.export("adapting", "half", blend=0.5).is_dir()
    flip_a_bit(folder / "start/model.safetensors", 0.7)
    with pytest.raises(pretrain.UserError, match="has changed"):
        pretrain.export("adapting", "other", blend=0.5)


def test_a_released_run_resumes_after_its_start_has_moved(tmp_path, monkeypatch, command):
    folder = released.unpack("release-3", tmp_path, monkeypatch)
    (folder / "start").rename(folder / "moved")
    status, _, errors = command("--config", "adapting/config.yaml", "--init", "moved")
    assert status == 0, errors
    assert (folder / "adapting/model/model.safetensors").is_file()
