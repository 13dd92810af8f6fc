"""Tagging, from the user's files to the predictions and the kept model."""

import json
import random
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from seqeval.metrics import classification_report

from backbones.encoding.words import EncodedWords
from backbones.families import FAMILIES
from backbones.kinds import KINDS, kind_of
from data_utils.labelled.entities import entities, in_scheme
from data_utils.labelled.splits import Split
from data_utils.support.errors import UserError
from glue_eval import load_settings
from glue_eval.config import Training
from glue_eval.finetuning.loop import predict
from glue_eval.finetuning.models import ModelUnderTest
from glue_eval.reading.data import load_data
from glue_eval.scoring.tables import format_results

TAGGING = kind_of(KINDS["tagging"].new_task("ner", ("O", "B-A", "I-A")))
WORDS = ["red", "cat", "red", "dog", "the", "blue.green"]
SCHEMES = {
    "IOB2": ["B-PET", "I-PET", "B-PET", "I-PET", "O", "B-HUE"],
    "IOB1": ["I-PET", "I-PET", "B-PET", "I-PET", "O", "I-HUE"],
    "BIOES": ["B-PET", "E-PET", "B-PET", "E-PET", "O", "S-HUE"],
    "BILOU": ["B-PET", "L-PET", "B-PET", "L-PET", "O", "U-HUE"],
}
PHRASES = [
    [("red", "B-PET"), ("cat", "I-PET")],
    [("blue.green", "B-HUE")],
    [("blue", "B-HUE"), ("green", "I-HUE")],
]


def sentences(count, seed, phrases=3):
    choose = random.Random(seed)
    chosen = [choose.choices(PHRASES, k=choose.randint(1, phrases)) for _ in range(count)]
    return [
        [pair for phrase in one for pair in [*phrase, (choose.choice(["the", "sat"]), "O")]]
        for one in chosen
    ]


def conll(some, scheme="IOB2"):
    tags = [in_scheme([tag for _, tag in one], scheme) for one in some]
    rows = [zip(one, own, strict=True) for one, own in zip(some, tags, strict=True)]
    return "\n".join("".join(f"{word}\t{tag}\n" for (word, _), tag in one) for one in rows)


def columns(path):
    blocks = path.read_text(encoding="utf-8").strip("\n").split("\n\n")
    return [
        list(map(list, zip(*(line.split("\t") for line in block.split("\n")), strict=True)))
        for block in blocks
    ]


def by_seqeval(gold, predicted):
    report = classification_report(gold, predicted, output_dict=True, zero_division=0)
    names = {"f1": "f1-score", "precision": "precision", "recall": "recall", "mentions": "support"}
    scores = {
        kind: {ours: one[theirs] for ours, theirs in names.items()} for kind, one in report.items()
    }
    overall = {metric: scores["micro avg"][metric] for metric in TAGGING.reported}
    return pytest.approx(overall), {
        kind: pytest.approx(one) for kind, one in scores.items() if "avg" not in kind
    }


def score_types(gold, answers):
    texts = [tuple(tags.split("\t")) for tags in gold]
    return TAGGING.details(Split([], texts, gold), [answers], None)["by_type"]


def read(folder, **task):
    tasks = {"ner": {"folder": folder, **task}}
    return load_data(load_settings(extra_tasks=tasks, score_seen_rows=True))["ner"]


def put(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text, encoding="utf-8")
    return folder


@pytest.mark.parametrize("places", ["BI", "I", "BIES"])
def test_scores_equal_seqevals_on_random_tags(places):
    choose, tags = (
        random.Random(0),
        ["O", "O", *(f"{place}-{kind}" for place in places for kind in ("A", "B-C"))],
    )
    for _ in range(20):
        lengths = [choose.randint(1, 12) for _ in range(30)]
        gold, predicted = ([choose.choices(tags, k=length) for length in lengths] for _ in range(2))
        joined = [["\t".join(one) for one in side] for side in (gold, predicted)]
        assert (TAGGING.measure(*joined), score_types(*joined)) == by_seqeval(gold, predicted)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_same_examples(scheme, tmp_path):
    text = "".join(f"{word} {tag}\n" for word, tag in zip(WORDS, SCHEMES[scheme], strict=True))
    data = read(put(tmp_path, train_txt=text, dev_txt=text.lower()))
    assert data.train.labels == data.dev["ner"].labels == ["\t".join(SCHEMES["IOB2"])]
    assert (data.train.source.scheme, data.notes) == (scheme, [])
    assert in_scheme(SCHEMES["IOB2"], scheme) == SCHEMES[scheme]


def test_the_real_files_hold_the_published_mentions(real_data):
    data = read(real_data / "biomed/bc5cdr")
    splits = [data.train, data.dev["ner"], data.scored_test]
    assert [len(split.texts) for split in splits] == [4560, 4581, 4797]
    mentions = [
        [one["mentions"] for one in score_types(split.labels, split.labels).values()]
        for split in splits
    ]
    assert mentions == [[5203, 4182], [5347, 4246], [5385, 4424]]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("a B-X\nb O\n\nc O\nd PER\n", r"train\.txt, line 5: 'PER' is not a tag"),
        ('{"tokens": ["a"], "tags": [3]}\n', "line 1: '3' is not a tag.*tag_names"),
        ("a B-X\n\nb I-X\n\nc O\n", "line 2: a blank line follows every word"),
        ("a O\nb O\n\nc O\n", "every word of .* has the tag O"),
        ("text,label\nsome words,1\n", r"train\.txt holds no words with tags"),
    ],
)
def test_a_file_that_cannot_be_meant_is_refused(tmp_path, train, message):
    with pytest.raises(UserError, match=message):
        read(put(tmp_path, train_txt=train, dev_txt="a B-X\nb O\n"))


def test_tags_of_another_kind_get_a_hint(tmp_path):
    with pytest.raises(UserError, match="For tagging, tags must be like O and B-PER"):
        read(put(tmp_path, train_txt="It PRP\nrains VBZ\n\nGo VB\n", dev_txt="Go VB\n"))


def test_what_is_doubtful_in_a_file_is_noted(tmp_path):
    data = read(
        put(tmp_path, train_txt="a B-NP B-X\nb O O\n", dev_txt="a B-X\nb O\nc B-Y\n\nd I-X\n")
    )
    assert [note for note in data.notes if "line 5" in note or "lacks: Y" in note] == data.notes
    assert (len(data.notes), data.train.labels) == (2, ["B-X\tO"])


@pytest.mark.parametrize("max_length", [8, 9, 16, 400])
def test_every_word_is_answered_once_however_long_its_sentence(toy_model, max_length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy_model)
    texts = [tuple(word for word, _ in one) for one in sentences(20, 0, phrases=20)] + [
        ("cat." * 30, "\u200b", "dog")
    ]
    examples, words = (
        EncodedWords(texts, tokenizer, max_length),
        [word for text in texts for word in text],
    )
    rows = np.arange(len(examples))
    ids = examples.batch(rows)["input_ids"]
    assert ids.shape[1] <= max_length
    assert set(ids[:, 0]) | set(ids[rows, examples.lengths - 1]) == {
        tokenizer.cls_token_id,
        tokenizer.sep_token_id,
    }
    firsts = examples.answers(examples.fields["input_ids"])
    pieces = [
        tokenizer.encode(word, add_special_tokens=False) or [tokenizer.unk_token_id]
        for word in words
    ]
    assert firsts.tolist() == [one[0] for one in pieces]
    trained = examples.targets(np.zeros(2 * len(words), int), rows, ids.shape[1]) == 0
    assert ids[trained].tolist() == [piece for one in pieces for piece in one]


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_words_get_the_pieces_that_they_have_in_running_text(kind):
    from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer, processors

    texts = [("Zürich", "naïvely", "ran", "3,000", "km"), ("ran", "(", "anti-TNF", ")", "Zürich")]
    trained = ByteLevelBPETokenizer() if kind == "byte-level" else SentencePieceBPETokenizer()
    trained.train_from_iterator(
        map(" ".join, texts), special_tokens=["<s>", "<pad>", "</s>", "<unk>"]
    )
    trained.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, pad_token="<pad>"
    )
    ids = EncodedWords(texts, tokenizer, 99).batch(np.arange(2))["input_ids"]
    assert ids.tolist() == tokenizer(list(map(" ".join, texts)), padding=True)["input_ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_tags_as_the_stock_model_does(make_model, family):
    candidate = ModelUnderTest(make_model(family, head="TokenClassification"), 30)
    model = candidate.for_task(TAGGING, dropout=0.0)
    stock = transformers.AutoModelForTokenClassification.from_config(
        deepcopy(model.config), attn_implementation="eager"
    )
    stock.load_state_dict(model.state_dict())
    texts = [("red", "cat", "sat", "here"), ("dog",)]
    alone = [
        stock.eval()(
            torch.tensor([candidate.tokenization.tokenizer.encode(" ".join(text))])
        ).logits[0, 1:-1]
        for text in texts
    ]
    ours = predict(model, TAGGING.encode(texts, candidate.tokenization), Training())
    np.testing.assert_allclose(ours, torch.cat(alone).detach(), atol=1e-5)


def test_a_tagger_learns_is_written_back_and_works_in_a_pipeline(score, tmp_path):
    long = sentences(3, 2, phrases=40)
    files = {
        "train_tsv": sentences(96, 0, phrases=12),
        "dev_tsv": sentences(12, 1, phrases=30),
        "test_tsv": long,
    }
    folder = put(tmp_path / "ner", **{name: conll(some, "BIOES") for name, some in files.items()})
    # With so few phrases, every long sentence is a near copy of every other.
    settings = {"keep_models": True, "max_epochs": 8, "dropout": 0, "score_seen_rows": True}
    results = score(tasks=[], extra_tasks=[folder], **settings)
    entry, save = results["extra_tasks"]["ner"], tmp_path / "out"
    assert results["files"] == ["predictions/ner-dev.tsv", "predictions/ner-test.tsv", "models/ner"]
    assert entry["score"] == entry["test"]["score"] == 1
    assert max(map(len, long)) > 48  # twice a row
    assert columns(save / results["files"][1]) == [
        [words, gold, gold] for words, gold in columns(folder / "test.tsv")
    ]
    assert "HUE" in format_results(results)

    tagger = transformers.pipeline(
        "ner", model=str(save / "models/ner"), aggregation_strategy="simple", device="cpu"
    )
    found = [
        (one["entity_group"], one["start"], one["end"])
        for one in tagger("red cat the blue.green sat")
    ]
    assert found == [("PET", 0, 7), ("HUE", 12, 22)]


def stock_tags(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    for words in texts:
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            best = model(**inputs).logits[0].argmax(1)
        yield [
            model.config.id2label[int(best[inputs.word_ids().index(at)])]
            for at in range(len(words))
        ]


def test_a_finished_tagger_gives_its_stock_tags_in_the_form_of_the_input(
    score, make_model, tmp_path
):
    from pyarrow import Table, parquet

    names = ["O", "B-PET", "I-PET", "B-HUE", "I-HUE"]
    model = make_model(
        head="TokenClassification", id2label=dict(enumerate(names)), initializer_range=0.5
    )
    some = sentences(30, 0, phrases=6)
    texts, gold = ([[pair[at] for pair in one] for one in some] for at in (0, 1))
    records = [
        {"id": n, "tokens": texts[n], "tags": list(map(names.index, gold[n]))}
        for n in range(len(some))
    ]
    put(
        tmp_path,
        a_jsonl="\n".join(map(json.dumps, records)),
        c_conll="-DOCSTART-\tO\n\n" + conll(some, "IOB1"),
    )
    parquet.write_table(Table.from_pylist(records), tmp_path / "b.parquet")
    tasks = {
        name[0]: {"dev": tmp_path / name, "tag_names": names}
        for name in ("a.jsonl", "b.parquet", "c.conll")
    }
    results = score(model=model, tasks=[], extra_tasks=tasks, max_epochs=0, max_seq_length=8)

    stock, written = list(stock_tags(model, texts)), tmp_path / "out/predictions"
    expected = [
        record | {"tags": gold[n], "prediction": stock[n]} for n, record in enumerate(records)
    ]
    assert list(map(json.loads, (written / "a-dev.jsonl").read_bytes().splitlines())) == expected
    assert parquet.read_table(written / "b-dev.parquet").to_pylist() == expected
    assert [one[2] for one in columns(written / "c-dev.conll")] == [["O"], *stock]
    for entry in results["extra_tasks"].values():
        assert (entry["metrics"], entry["by_type"]) == by_seqeval(gold, stock)
        assert 0 < entry["score"] == entry["metrics"]["f1"] < 1
    with pytest.raises(UserError, match="needs tags such as O and B-PER"):
        score(
            model=make_model(head="TokenClassification"), tasks=[], extra_tasks=tasks, max_epochs=0
        )


@pytest.mark.slow
def test_a_public_tagger_gives_its_stock_tags(score, hub_model, tmp_path):
    texts = [
        text.split()
        for text in ("Wolfgang Schäuble left Baden-Baden for the U.N. in New York .", "It rains")
    ]
    texts.append(texts[0] * 9)  # longer than max_seq_length
    put(tmp_path, dev_txt=conll([[(word, "O") for word in words] for words in texts]))
    model = hub_model("dslim/bert-base-NER")
    score(model=model, tasks=[], extra_tasks={"ner": tmp_path}, max_epochs=0, max_seq_length=128)
    predicted = [one[2] for one in columns(tmp_path / "out/predictions/ner-dev.txt")]
    assert predicted == list(stock_tags(model, texts))
    assert entities(predicted[0])[0] == ("PER", 0, 2)
