"""New words and a transferred vocabulary, for each kind of tokenizer, judged by stock
transformers.
"""

import json
import logging
import random
import re
import shutil
import string
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from tokenizers import models, pre_tokenizers, trainers
from transformers import AutoModelForMaskedLM, AutoTokenizer

import kit
from backbones.configs import new_config
from backbones.families import FAMILIES
from backbones.loading import new_model, save_model
from backbones.vocabulary import fit_vocabulary
from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import load_tokenizer
from data_utils.vocabulary import VocabularySource

TINY = "google/bert_uncased_L-2_H-128_A-2"
ORDINARY = "the river moved past a window and the teacher found functional engines in harbours"
TERMS = ["cardiogram", "nephrology", "rivaroxaban", "nctio", "hepatitis", "hepatology"]
CONTROLS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
RUN = {"batch_size": 4, "seq_length": 32, "train_tokens": 256, "split": "1"}


def write_text(path, words, documents=40):
    rng = random.Random(0)
    path.write_text(
        "\n\n".join(" ".join(rng.choices(words, k=30)) + "." for _ in range(documents)),
        encoding="utf-8",
    )
    return str(path)


def make_tokenizer(kind):
    """One of transformers' own classes, which rebuild their pipeline on loading.

    Each knows ORDINARY's words.
    """
    words, letters = sorted(set(ORDINARY.split())), string.ascii_lowercase + "."
    if kind == "bert":  # with control tokens in its midst, as BERT's has
        entries = [
            "[PAD]",
            *letters,
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *words[1:],
            *(f"##{c}" for c in letters),
        ]
        return transformers.BertTokenizer(vocab={entry: id_ for id_, entry in enumerate(entries)})
    if kind == "xlm-roberta":
        entries = [(f"▁{word}", -3.0) for word in words] + [
            (letter, -5.0) for letter in f"▁{letters}"
        ]
        return transformers.XLMRobertaTokenizer(
            vocab=[(control, 0.0) for control in CONTROLS[:4]] + entries
        )
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(
        [ORDINARY], trainers.BpeTrainer(special_tokens=CONTROLS[:4], initial_alphabet=alphabet)
    )
    model = json.loads(learner.to_str())["model"]  # <mask> is added after the last entry
    return transformers.RobertaTokenizer(
        vocab=model["vocab"], merges=list(map(tuple, model["merges"]))
    )


def make_model(kind, folder, spare_rows=0, **options):
    tokenizer = make_tokenizer(kind)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    ids = {"vocab_size": len(tokenizer) + spare_rows, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **ids, **options)
    )
    torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def source(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENIZERS_PARALLELISM", "false")
        return make_model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("clinic") / "notes.txt", TERMS + ORDINARY.split()[:6])


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def assert_rows_follow_pieces(before, after, words, rarer=0):
    """Shared tokens keep their rows, and each of `words` is one token with the mean of its
    old pieces.
    """
    old, new = AutoTokenizer.from_pretrained(before), AutoTokenizer.from_pretrained(after)
    pairs = [(id_, [old.vocab[token]]) for token, id_ in new.vocab.items() if token in old.vocab]
    for word in words:
        (id_,) = (
            ids_of(new, f" {word}")[-1:]
            if word in new.added_tokens_encoder
            else ids_of(new, f" {word}")
        )
        pairs.append((id_, ids_of(old, f" {word}")))
        assert len(pairs[-1][1]) > 1
    old_model, new_model = (
        AutoModelForMaskedLM.from_pretrained(before),
        AutoModelForMaskedLM.from_pretrained(after),
    )
    for layer, name in [("input", "weight"), ("output", "weight"), ("output", "bias")]:
        was, now = (
            getattr(getattr(model, f"get_{layer}_embeddings")(), name)
            for model in (old_model, new_model)
        )
        expected = [
            was[pieces].mean(0) - (name == "bias") * rarer * (len(pieces) - 1)
            for _, pieces in pairs
        ]
        torch.testing.assert_close(now[[id_ for id_, _ in pairs]], torch.stack(expected))


def assert_export_has_the_ids_trained_on(run, values):
    exported, rig = AutoTokenizer.from_pretrained(run / "model"), kit.Rig.of(**values)
    text = f"{ORDINARY} {' '.join(TERMS)}, (hepatitises) cardiograms."
    ours = rig.start.tokenizer
    assert exported(text)["input_ids"] == [ours.cls_id, *ours.encode(text)[0], ours.sep_id]
    assert (exported.mask_token_id, exported.pad_token_id, len(exported)) == (
        ours.mask_id,
        ours.pad_id,
        ours.size,
    )
    assert load_tokenizer(run / "model").key == ours.key


def test_new_words_shorten_the_corpus_and_cut_no_other_word(source, corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    values = RUN | {
        "init": source,
        "train_data": corpus,
        "new_words": 60,
        "cache_dir": str(tmp_path / "cache"),
    }
    run = kit.train(tmp_path / "run", **values, lr=1e-12)
    old, new = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained(run / "model")
    assert old.vocab.items() < new.vocab.items()
    assert ids_of(new, f"{ORDINARY} junction sanction") == ids_of(
        old, f"{ORDINARY} junction sanction"
    )
    assert_rows_follow_pieces(source, run / "model", TERMS)
    assert_export_has_the_ids_trained_on(run, values)

    lines = Path(corpus).read_text(encoding="utf-8").split("\n\n")
    before, after = (sum(map(len, ids_of(one, lines))) for one in (old, new))
    assert f"{1 - after / before:.1%} shorter" in caplog.text
    assert f"has only {len(new) - len(old)} to add" in caplog.text
    assert caplog.text.count("Fitting the vocabulary") == 1


def test_the_number_of_new_words_is_exact_and_the_costliest_come_first(source, tmp_path):
    text = write_text(
        tmp_path / "a.txt",
        ["nephrology"] * 9 + ["zq", "wyx", "jkv", "qqq", "xz", "1984", "river"] * 2,
    )
    old = load_tokenizer(source)
    count = (
        len(old.encode("a nephrology")[0]) - len(old.encode("a")[0]) - 1 if "BPE" in old.kind else 1
    )
    new = VocabularySource([text], ReadSettings()).new_words(old, count)
    assert new.size == old.size + count
    assert len(new.encode("a nephrology")[0]) == len(new.encode("a")[0]) + 1


def test_new_words_give_no_word_of_the_corpus_more_pieces(tmp_path):
    entries = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "tread",
        "##mill",
        *(f"##{c}" for c in "mil"),
        ".",
        "z",
    ]
    (tmp_path / "vocab.txt").write_text("\n".join(entries), encoding="utf-8")
    text = write_text(tmp_path / "a.txt", ["treadm"] * 200 + ["zill"] * 20 + ["treadmill"])
    old = load_tokenizer(tmp_path / "vocab.txt")
    new = VocabularySource([text], ReadSettings()).new_words(old, 1)
    assert [new.piece(id_) for id_ in new.encode("treadmill zill")[0]] == [
        "tread",
        "##mill",
        "zill",
    ]


def test_a_trained_vocabulary_replaces_the_models(source, corpus, tmp_path):
    values = RUN | {
        "init": source,
        "train_data": corpus,
        "transfer_vocabulary": True,
        "vocab_size": 400,
    }
    run = kit.train(tmp_path / "run", **values, lr=1e-12)
    old, new = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained(run / "model")
    assert (type(new), new.special_tokens_map) == (type(old), old.special_tokens_map)
    assert not any("teacher" in token for token in new.vocab)
    assert AutoModelForMaskedLM.from_pretrained(run / "model").config.vocab_size == len(new) <= 400
    assert_rows_follow_pieces(source, run / "model", TERMS[::2], rarer=1)
    assert_export_has_the_ids_trained_on(run, values)


def test_both_give_the_same_tokenizer_every_time(source, tmp_path):
    # Every word is equally frequent, so each choice is a tie.
    letters = string.ascii_lowercase[:12]
    ties = " ".join(f"q{a}{b}{a}zz" for a in letters for b in letters)
    text = tmp_path / "a.txt"
    text.write_text("\n\n".join(f"{ties} {number}" for number in range(5)), encoding="utf-8")
    old, made = load_tokenizer(source), set()
    for attempt in range(3):
        words = VocabularySource([str(text)], ReadSettings(), tmp_path / str(attempt))
        made.add(
            (
                words.new_words(old, 40).key,
                words.transfer(old, None, 300 if "BPE" in old.kind else 90).key,
            )
        )
    assert len(made) == 1


def test_a_given_vocabulary_is_matched_by_text_and_by_role(tmp_path):
    source = make_model("bert", tmp_path / "source", tie_word_embeddings=False)
    entries = [
        "<unk>",
        "<s>",
        "</s>",
        "<pad>",
        "<mask>",
        "River",
        "nephrology",
        "##ology",
        "ж",
        "я",
        ".",
    ]
    roles = dict(
        zip(
            ["unk_token", "cls_token", "sep_token", "pad_token", "mask_token"],
            entries,
            strict=False,
        )
    )
    given = transformers.BertTokenizer(
        vocab={e: id_ for id_, e in enumerate(entries)}, do_lower_case=False, **roles
    )
    given.save_pretrained(tmp_path / "given")
    rig = kit.Rig.of(
        **RUN,
        init=source,
        train_data=kit.write_corpus(tmp_path / "known.txt", [["River nephrology"] * 40] * 5),
        tokenizer=str(tmp_path / "given"),
        transfer_vocabulary=True,
    )
    model, before = (
        rig.start.model(rig.settings, rig.plan.tasks).encoder.model,
        AutoModelForMaskedLM.from_pretrained(source),
    )

    old = AutoTokenizer.from_pretrained(source).vocab
    spelt = [["[UNK]"], ["[CLS]"], ["[SEP]"], ["[PAD]"], ["[MASK]"], ["river"]]
    spelt += [["n", *(f"##{c}" for c in "ephrology")], [f"##{c}" for c in "ology"]]
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        rows, old_rows = getattr(model, layer)().weight, getattr(before, layer)().weight
        torch.testing.assert_close(
            rows[:8], torch.stack([old_rows[[old[p] for p in ps]].mean(0) for ps in spelt])
        )
        assert (
            torch.cosine_similarity(rows[8], rows[9], 0) < 0.9
        )  # the old vocabulary spells neither
    assert model.config.pad_token_id == model.get_input_embeddings().padding_idx == 3


@pytest.mark.parametrize(
    "change", [{"new_words": 5}, {"transfer_vocabulary": True, "vocab_size": 300}]
)
def test_a_run_resumes_without_its_source_or_its_cache(source, corpus, tmp_path, change):
    init, cache = shutil.copytree(source, tmp_path / "init"), tmp_path / "cache"
    values = (
        RUN
        | change
        | {"init": str(init), "train_data": corpus, "cache_dir": str(cache), "save_iters": 1}
    )
    whole = kit.train(tmp_path / "whole", **values)
    cut = shutil.copytree(whole, tmp_path / "cut")
    for gone in (kit.checkpoints(cut)[-1], cut / "model", init, cache):
        shutil.rmtree(gone)
    kit.assert_same_run(whole, kit.train(cut, **values))


@pytest.mark.parametrize("where", ["beside", "in the model's folder"])
def test_added_tokens_start_from_their_pieces_with_a_warning(
    source, corpus, tmp_path, caplog, where
):
    more = shutil.copytree(source, tmp_path / "more")
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(TERMS[:2])
    tokenizer.save_pretrained(more)
    values = {"init": source, "tokenizer": str(more)} if where == "beside" else {"init": str(more)}
    run = kit.train(tmp_path / "run", **RUN, **values, train_data=corpus, lr=1e-12)
    assert re.search("2 word.s. from add_tokens, such as 'cardiogram'.*new_words", caplog.text)
    assert_rows_follow_pieces(source, run / "model", TERMS[:2])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_new_words_and_keeps_its_old_logits(family, corpus, tmp_path):
    make_tokenizer("xlm-roberta").save_pretrained(tmp_path / "old")
    old = load_tokenizer(tmp_path / "old")
    new = VocabularySource([corpus], ReadSettings()).new_words(old, 3)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = new_model(new_config(family, None, sizes, old, 32))
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    save_model(model, old, tmp_path / "old")
    fit_vocabulary(model, old, new)
    save_model(model, new, tmp_path / "new")
    ids = torch.tensor(old.encode(ORDINARY)[0])[None]
    before, after = (
        AutoModelForMaskedLM.from_pretrained(tmp_path / name)(ids).logits for name in ("old", "new")
    )
    means = [
        before[..., old.encode(new.decode([id_]))[0]].mean(-1, keepdim=True)
        for id_ in range(old.size, new.size)
    ]
    torch.testing.assert_close(after, torch.cat([before, *means], -1))


def test_new_words_fill_a_padded_table_first(corpus, tmp_path):
    source = make_model("bert", tmp_path / "source", spare_rows=9)
    run = kit.train(tmp_path / "run", **RUN, init=source, train_data=corpus, new_words=6, lr=1e-12)
    assert_rows_follow_pieces(source, run / "model", TERMS)
    sizes = {
        transformers.AutoConfig.from_pretrained(folder).vocab_size
        for folder in (source, run / "model")
    }
    assert len(sizes) == 1


def test_a_store_serves_only_if_it_was_prepared_with_the_new_words(source, corpus):
    old, values = load_tokenizer(source), RUN | {"init": source, "new_words": 5}
    extended = kit.Rig.of(**values, train_data=corpus).start.tokenizer
    with_words, without = (
        str(prepare([corpus], one, ReadSettings(), workers=1)[0].path) for one in (extended, old)
    )
    assert kit.Rig.of(**values, train_data=with_words).start.tokenizer.key == extended.key
    with pytest.raises(UserError, match="new_words needs text"):
        kit.Rig.of(**values, train_data=without)


def test_vocabularies_that_cannot_be_transferred_are_refused(corpus, tmp_path):
    source = make_model("roberta", tmp_path / "source")
    values = RUN | {"init": source, "train_data": corpus, "transfer_vocabulary": True}
    make_tokenizer("bert").save_pretrained(tmp_path / "wordpiece")
    moved = make_tokenizer("roberta")
    moved.pad_token = "<unk>"
    moved.save_pretrained(tmp_path / "moved")
    for changes, cause in [
        ({"tokenizer": str(tmp_path / "wordpiece")}, "is byte BPE and the new one is WordPiece"),
        ({"tokenizer": str(tmp_path / "moved")}, "counts positions from its padding"),
        ({"freeze_layers": 0}, "transfer_vocabulary needs the embeddings trained"),
        ({"vocab_size": 200}, "Set it to 261 or more"),
    ]:
        with pytest.raises(UserError, match=cause):
            kit.train(tmp_path / "run", **values, **changes)


@pytest.mark.slow
def test_new_words_shorten_clinical_text_and_leave_ordinary_english(real_data, hub_model):
    if not (real_data / "biomed").is_dir():
        pytest.skip("the folder of real data has no biomed/")
    old = load_tokenizer(hub_model(TINY, weights=False))
    new = VocabularySource([str(real_data / "biomed/corpus/train")], ReadSettings()).new_words(
        old, 1000
    )
    old, new = AutoTokenizer.from_pretrained(old.path), AutoTokenizer.from_pretrained(new.path)
    records = (real_data / "biomed/corpus/valid.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
    clinical = " ".join(json.loads(record)["text"] for record in records)
    assert len(ids_of(new, clinical)) < 0.96 * len(ids_of(old, clinical))
    words = (real_data / "corpus/wikitext-2/valid.txt").read_text(encoding="utf-8").split()
    assert (
        sum(a != b for a, b in zip(ids_of(old, words), ids_of(new, words), strict=True))
        < len(words) / 1000
    )


@pytest.mark.slow
def test_a_transferred_vocabulary_starts_from_a_lower_loss_than_random_rows(
    real_data, hub_model, tmp_path
):
    articles = (
        (real_data / "corpus/german/dewiki_00").read_text(encoding="utf-8").split("</doc>\n")[:-1]
    )
    (text := tmp_path / "wiki_00").write_text(
        "</doc>\n".join([*articles[:-30], ""]), encoding="utf-8"
    )
    source = str(hub_model(TINY))
    rig = kit.Rig.of(
        init=source, train_data=str(text), transfer_vocabulary=True, vocab_size=8000, split="1"
    )
    model = rig.start.model(rig.settings, rig.plan.tasks).encoder.model
    rig.start.tokenizer.copy_to(tmp_path / "model")
    model.save_pretrained(tmp_path / "model")
    model = AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
    old, new = (
        AutoTokenizer.from_pretrained(source),
        AutoTokenizer.from_pretrained(tmp_path / "model"),
    )

    held_out = re.sub("<doc.*>", "", " ".join(articles[-30:]))
    ids = torch.tensor(ids_of(new, held_out)[: 64 * 126]).view(64, 126)
    ids = torch.cat(
        [torch.full((64, 1), new.cls_token_id), ids, torch.full((64, 1), new.sep_token_id)], 1
    )
    torch.manual_seed(0)
    masked = (torch.rand(ids.shape) < 0.15) & (ids != new.cls_token_id) & (ids != new.sep_token_id)

    @torch.no_grad()
    def loss():
        return model(
            ids.masked_fill(masked, new.mask_token_id), labels=ids.masked_fill(~masked, -100)
        ).loss.item()

    losses = {"transferred": loss()}
    for name, kept in [("random new rows", old.get_vocab()), ("all random", old.get_added_vocab())]:
        rows = sorted(id_ for token, id_ in new.get_vocab().items() if token not in kept)
        model.get_input_embeddings().weight.data[rows] = 0.02 * torch.randn(
            len(rows), model.config.hidden_size
        )
        model.get_output_embeddings().bias.data[rows] = 0
        losses[name] = loss()
    print(losses, len(ids_of(old, held_out)), "->", len(ids_of(new, held_out)))
    assert losses["transferred"] < min(losses["random new rows"], losses["all random"])
