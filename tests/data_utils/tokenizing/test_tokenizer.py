"""Our ids are those of stock transformers, and the flags are right for every kind of tokenizer."""

import json
import pickle
import shutil
import string

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from data_utils.prepare import train_tokenizer
from data_utils.readers.reading import ReadSettings
from data_utils.store import CAPITAL, SENTENCE_START, WORD_START
from data_utils.support.errors import UserError
from data_utils.tokenizing import coder
from data_utils.tokenizing.tokenizer import Tokenizer, load_tokenizer
from data_utils.vocabulary import VocabularySource

CONTROLS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
HUB = [
    "google/bert_uncased_L-2_H-128_A-2",
    "FacebookAI/roberta-base",
    pytest.param("google-bert/bert-base-cased", marks=pytest.mark.slow),
    pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.slow),
    pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
]


def stock(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def small_tokenizer(kind, text, folder):
    if kind == "byte-bpe":
        made = tokenizers.Tokenizer(models.BPE())
        made.pre_tokenizer, made.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=330, special_tokens=CONTROLS, initial_alphabet=alphabet
        )
        made.train_from_iterator([text], trainer)
    else:
        pieces = ["▁", "▁river", "▁stone", "ern", "▁中", *string.printable.strip(), *"中文Éé"]
        made = tokenizers.Tokenizer(
            models.Unigram([(c, 0.0) for c in CONTROLS] + [(p, -5.0) for p in pieces], 3)
        )
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        made.add_special_tokens(CONTROLS)
    made.post_processor = processors.RobertaProcessing(
        ("</s>", 2), ("<s>", 0), add_prefix_space=False
    )
    made.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module", params=["wordpiece", "byte-bpe", "sentencepiece", *HUB])
def pair(request, tokenizer, prose, hub_model, tmp_path_factory):
    """One of ours, and what stock transformers makes of its folder or of its hub original."""
    folder = tmp_path_factory.mktemp("source")
    if "/" in request.param:
        source = hub_model(request.param, weights=False)
        return load_tokenizer(source, folder), stock(source)
    if request.param != "wordpiece":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TOKENIZERS_PARALLELISM", "false")
            tokenizer = load_tokenizer(small_tokenizer(request.param, prose(100), folder), folder)
    return tokenizer, stock(tokenizer.path)


WORDS = st.text(
    string.ascii_letters + "0123456789.,'\"-()!éÉßİ中文。😀\u0301\xad", min_size=1, max_size=12
)


@given(st.lists(WORDS | st.sampled_from(["river", "Stone", "don't"]), max_size=12))
def test_ids_are_those_of_stock_transformers(pair, words):
    ours, theirs = pair
    text = " ".join(words)
    assert ours.encode(text)[0].tolist() == theirs(text, add_special_tokens=False)["input_ids"]


def test_a_stored_document_is_tokenised_as_a_whole_text_would_be(pair, write, build, prose):
    ours, theirs = pair
    paragraphs = [
        prose(5),
        "It ends (here). “Does it?” Yes.No, ask Yahoo!News or (why?).Then go.",
        prose(3, seed=1),
    ]
    store = build(write("a.txt", "\n".join(paragraphs)), tokenizer=ours, text_layout="file")
    assert (
        store.tokens.tolist() == theirs(" ".join(paragraphs), add_special_tokens=False)["input_ids"]
    )


def test_facts_agree_with_stock_transformers(pair):
    ours, theirs = pair
    assert (ours.cls_id, ours.sep_id) == (theirs.cls_token_id, theirs.sep_token_id)
    assert (ours.mask_id, ours.pad_id, ours.size) == (
        theirs.mask_token_id,
        theirs.pad_token_id,
        len(theirs),
    )
    assert set(theirs.all_special_ids) <= set(ours.special_ids)
    assert theirs("a", "b")["input_ids"].count(ours.sep_id) == ours.pair_separators + 1
    assert ours.piece_lengths[ours.encode("river stone lanterns unlit")[0]].sum() == len(
        "riverstonelanternsunlit"
    )


def test_word_starts_and_capitals(pair):
    ours, _ = pair
    ids, flags = ours.encode("Xqzv river, Lanternqx (stone) 中 文 unZ")
    words = np.split(ids, np.flatnonzero(flags & WORD_START)[1:])
    spelt = [ours.decode(word).strip().lower() for word in words]
    assert spelt == ["xqzv", "river", ",", "lanternqx", "(", "stone", ")", "中", "文", "unz"]
    capitals = np.split(flags & CAPITAL > 0, np.flatnonzero(flags & WORD_START)[1:])
    assert [int(word.sum()) for word in capitals[:-1]] == [1, 0, 0, 1, 0, 0, 0, 0, 0]
    assert capitals[-1][-1] == (ours.piece_lengths[ids[-1]] == 1)
    assert np.flatnonzero(flags & SENTENCE_START).tolist() == [0]


def test_each_chinese_character_is_a_word(pair):
    ours, _ = pair
    ids, flags = ours.encode("文中a文")
    assert [
        ours.decode(word).strip() for word in np.split(ids, np.flatnonzero(flags & WORD_START)[1:])
    ] == [*"文中a文"]


def test_control_strings_in_the_text_are_ordinary_text(pair):
    ours, _ = pair
    text = "a [SEP] b[MASK] [CLS] [PAD] [UNK] <s> </s>c <mask> <pad> <unk> <|endoftext|>"
    ids, _ = ours.encode(text)
    assert not set(ids.tolist()) & set(ours.special_ids)
    assert ours.decode(ids).lower().replace(" ", "") == text.lower().replace(" ", "")


def test_a_copy_has_the_same_key_and_ids(pair, tmp_path):
    ours, _ = pair
    shutil.copytree(ours.path, tmp_path / "export")
    (tmp_path / "export/config.json").write_text('{"model_type": "bert"}', encoding="utf-8")
    assert load_tokenizer(tmp_path / "export", tmp_path).key == ours.key
    assert pickle.loads(pickle.dumps(ours)).key == ours.key


def test_a_tokenizer_in_use_outlives_its_folder(tokenizer, tmp_path):
    used = Tokenizer(shutil.copytree(tokenizer.path, tmp_path / "cached"))
    assert used.size == tokenizer.size
    shutil.rmtree(used.path)
    used.copy_to(tmp_path / "saved")
    assert Tokenizer(tmp_path / "saved").key == tokenizer.key


def test_forgetting_words_changes_nothing(tokenizer, monkeypatch):
    texts = ["", *(f"w{number} river {'x' * 60} W{number // 2}" for number in range(50)), " "]
    expected = tokenizer.encode_batch(texts)
    monkeypatch.setattr(coder, "MAX_CACHED_WORDS", 8)
    forgetful = Tokenizer(tokenizer.path)
    for text, (ids, flags) in zip(texts, expected, strict=True):
        assert [array.tolist() for array in forgetful.encode(text)] == [
            ids.tolist(),
            flags.tolist(),
        ]


@pytest.mark.parametrize("model_config", [False, True])
@pytest.mark.parametrize(
    ("pieces", "expected"), [(["Paris", "paris"], [5, 6]), (["rome", "paris"], [6, 6])]
)
def test_a_bare_vocabulary_decides_the_casing(write, tmp_path, model_config, pieces, expected):
    path = write("vocab.txt", "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]))
    if model_config:
        path = write("config.json", '{"model_type": "bert"}').parent
    ours = load_tokenizer(path, tmp_path)
    assert ours.encode("Paris paris")[0].tolist() == expected
    assert stock(ours.path)("Paris paris", add_special_tokens=False)["input_ids"] == expected


def test_a_few_capitals_do_not_make_a_vocabulary_cased(write, tmp_path):
    pairs = [a + b for a in string.ascii_lowercase for b in string.ascii_lowercase]
    path = write(
        "vocab.txt",
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "oslo", "O", "Δ", *pairs]),
    )
    ours = load_tokenizer(path, tmp_path)
    assert ours.encode("Oslo OF")[0].tolist() == [5, 8 + pairs.index("of")]
    assert stock(ours.path).tokenize("Oslo OF") == ["oslo", "of"]
    write("tokenizer_config.json", '{"do_lower_case": false}')
    assert load_tokenizer(path.parent, tmp_path).encode("O")[0].tolist() == [6]


@pytest.mark.parametrize("controls", [["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"], CONTROLS])
@pytest.mark.parametrize("config", ["{}", '{"tokenizer_class": "RobertaTokenizer"}'])
def test_a_vocab_txt_is_wordpiece_whatever_the_family(write, tmp_path, controls, config):
    write("config.json", '{"model_type": "roberta"}')
    write("tokenizer_config.json", config)
    source = write("vocab.txt", "\n".join([*controls, "stone", "##s"])).parent
    ours = load_tokenizer(source, tmp_path)
    assert (ours.size, ours.encode("Stones x")[0].tolist()) == (7, [5, 6, 3])
    ours.copy_to(source)
    assert stock(source)("Stones x")["input_ids"] == [0, 5, 6, 3, 2]


def test_a_tokenizer_without_its_vocabulary_is_blamed(write, tmp_path):
    write("config.json", '{"model_type": "bert"}')
    with pytest.raises(UserError, match="BertTokenizer can read: it has only special tokens"):
        load_tokenizer(write("vocab.json", '{"stone": 0}').parent, tmp_path)


@pytest.mark.parametrize("model_config", [False, True])
def test_a_lone_spm_model_is_loaded(write, prose, tmp_path, model_config):
    import sentencepiece

    path = write("spm.model", b"")
    names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    with path.open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(prose(99).split(".")),
            model_writer=stream,
            vocab_size=45,
            minloglevel=2,
            **names,
            **ids,
        )
    ours = load_tokenizer(
        write("config.json", '{"model_type": "deberta-v2"}').parent if model_config else path,
        tmp_path,
    )
    text = prose(3, seed=1).replace(".", "")
    assert ours.encode(text)[0].tolist() == sentencepiece.SentencePieceProcessor(str(path)).encode(
        text
    )
    assert (ours.pad_id, ours.cls_id, ours.sep_id, ours.mask_id) == (0, 1, 2, 45)


def test_unusable_tokenizers_are_refused(write, tmp_path):
    with pytest.raises(UserError, match="holds no tokenizer"):
        load_tokenizer(write("none/config.json", "{}").parent, tmp_path)
    with pytest.raises(UserError, match="cannot be loaded"):
        load_tokenizer(write("cut/tokenizer.json", '{"model"').parent, tmp_path)
    write("decoder/merges.txt", "#version: 0.2\n")
    write("decoder/vocab.json", json.dumps({"a": 0, "<|endoftext|>": 1}))
    with pytest.raises(UserError, match="has no cls_token, sep_token, mask_token, pad_token"):
        load_tokenizer(write("decoder/config.json", '{"model_type": "gpt2"}').parent, tmp_path)


def test_training_gives_the_same_tokenizer_every_time(write, tmp_path):
    # Every pair of letters is equally frequent, so each merge is a tie.
    letters = string.ascii_lowercase
    words = " ".join(f"{a}{b}{a}" for a in letters for b in letters)
    path = write("a.txt", "\n\n".join(f"{words} {number}" for number in range(5)))
    trained = [
        train_tokenizer([str(path)], ReadSettings(), 200, tmp_path / str(run)) for run in range(4)
    ]
    assert len({(one.path / "tokenizer.json").read_bytes() for one in trained}) == 1
    assert trained[0].size == 200


@pytest.mark.parametrize("kind", ["wordpiece", "byte-bpe", "sentencepiece"])
def test_no_new_entry_spells_what_only_a_few_documents_hold(
    kind, tokenizer, write, prose, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    notes = [f"{prose(3, seed)} The dialysis went well." for seed in range(30)]
    notes[0] += "\nMr Zybulski slept." * 200
    notes[1] += " zybulskis zybulskiego zybulskiemu zybulskim zybulska zybulscy"
    notes += [f"{prose(2)} The password is qwxjvkqq."] * 20  # Copies are one document.
    paths = [str(write("notes.txt", "\n\n".join(notes)))]
    if kind != "wordpiece":
        tokenizer = load_tokenizer(small_tokenizer(kind, prose(100), tmp_path), tmp_path)
    source = VocabularySource(paths, ReadSettings(), tmp_path)
    extended = source.new_words(tokenizer, 500)
    assert "dialysis" in " ".join(extended.vocab())
    for made in (
        extended,
        source.transfer(tokenizer, None, 1000),
        train_tokenizer(paths, ReadSettings(), 1000, tmp_path),
    ):
        entries = " ".join(made.vocab()).lower()
        assert "harbour" in entries
        assert not any(part in entries for part in ("zyb", "bul", "ski", "qwx", "vkq", "slept"))


def test_a_large_alphabet_does_not_overflow_the_vocabulary(write, tmp_path):
    path = write("a.txt", "".join(map(chr, range(0x4E00, 0x5200))) + " 好好好 river river")
    trained = train_tokenizer([str(path)], ReadSettings(), 100, tmp_path)
    assert trained.size <= 100
    assert trained.decode(trained.encode("好 River")[0]) == "好 river"


def test_a_trained_tokenizer_keeps_the_marks_that_tell_words_apart(write, tmp_path):
    words = [
        "दिल",
        "दल",
        "सुर",
        "सर",
        "bàn",
        "bán",
        "ban",
        "ป่า",
        "ปา",
        "schön",
        "schon",
        "がか",
        "かか",
    ]
    trained = train_tokenizer(
        [str(write("a.txt", " ".join(words * 3)))], ReadSettings(), 100, tmp_path
    )
    assert [trained.decode(trained.encode(word)[0]) for word in words] == words
    assert (
        stock(trained.path)("Bàn सुर", add_special_tokens=False)["input_ids"]
        == trained.encode("bàn सुर")[0].tolist()
    )
    assert load_tokenizer(trained.path, tmp_path).key == trained.key


def test_a_tokenizer_trained_on_text_without_marks_reads_past_them(write, tmp_path):
    trained = train_tokenizer([str(write("a.txt", "cafe cafe"))], ReadSettings(), 100, tmp_path)
    assert trained.decode(trained.encode("Café")[0]) == "cafe"
