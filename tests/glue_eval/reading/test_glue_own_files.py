"""What the user's own files mean, as spreadsheets and annotation tools write them."""

import csv
import io
import json

import numpy as np
import pytest

from backbones.kinds import kind_of
from data_utils.support.errors import UserError
from glue_eval import load_settings
from glue_eval.reading.data import load_data

TEXTS = [f"ticket number {name} came in today" for name in ("one", "two", "three", "four")]
SETS = [["pay"], ["pay", "web"], ["web"], ["post", "web"]]
SENTENCE = "Ada Byron left New York, happy."
WORDS = ("Ada", "Byron", "left", "New", "York", ",", "happy", ".")
TAGS = ["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "O", "O", "O"]
SPANS = [(0, 9, "PER"), (15, 23, "LOC")]
STUDIO_SPANS = [{"start": a, "end": b, "text": SENTENCE[a:b], "labels": [c]} for a, b, c in SPANS]


def as_csv(records):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return "csv", text.getvalue()


def as_jsonl(records):
    return "jsonl", "".join(json.dumps(record) + "\n" for record in records)


def rows(cells, key="label", texts=TEXTS):
    return [{"text": text, key: cell} for text, cell in zip(texts, cells, strict=True)]


def from_label_studio(texts, values):
    def annotation(own, **more):
        return {"result": [{"from_name": "x", "value": value} for value in own], **more}

    tasks = [
        {"data": {"text": text}, "annotations": [annotation(own), annotation([], was_cancelled=1)]}
        for text, own in zip(texts, values, strict=True)
    ]
    return "json", json.dumps([*tasks, {"data": {"text": "not yet read"}, "annotations": []}])


@pytest.fixture
def read(tmp_path):
    """Reads one file as both the training and the dev file."""

    def read(file, **settings):
        suffix, content = file
        path = tmp_path / f"rows.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        task = {"train": path, "dev": path}
        return load_data(load_settings(tasks=[], extra_tasks={"mine": task}, **settings))["mine"]

    return read


def spelt(data):
    return list(map(kind_of(data.task).spell, data.train.labels))


def flags(sets, yes=1, no=0):
    return [
        {"id": n, "text": TEXTS[n]} | {name: yes if name in own else no for name in NAMES}
        for n, own in enumerate(sets)
    ]


NAMES = ["pay", "post", "web"]
LABEL_SETS = {
    "lists": as_jsonl(rows(SETS, "labels")),
    "Python's lists": as_csv(rows(SETS)),
    "NumPy's lists": as_csv(rows([np.array(own) for own in SETS])),
    "hashes": as_csv(rows(map("#".join, SETS))),
    "commas": as_csv(rows(map(", ".join, SETS), "tags")),
    "0/1 columns": as_csv(flags(SETS)),
    "ticks": as_csv(flags(SETS, "x", "")),
    "fastText": (
        "txt",
        "".join(f"__label__{' __label__'.join(own)} {TEXTS[n]}\n" for n, own in enumerate(SETS)),
    ),
    "Prodigy": as_jsonl(
        [row | {"options": [], "answer": "accept"} for row in rows(SETS, "accept")]
    ),
    "Label Studio": from_label_studio(TEXTS, [[{"choices": own}] for own in SETS]),
    "Label Studio's CSV": as_csv(
        rows([json.dumps({"choices": own}) if own[1:] else own[0] for own in SETS], "topic")
    ),
}


@pytest.mark.parametrize("form", LABEL_SETS)
def test_every_form_of_several_labels_gives_the_same_rows(read, form):
    data = read(LABEL_SETS[form])
    assert (data.task.kind, spelt(data)) == ("multilabel", SETS)
    assert data.train.texts == [(text,) for text in TEXTS]


def test_numbers_in_lists_can_be_named(read):
    for cells in ([[0], [0, 2], [2], [1, 2]], [[int(one in own) for one in NAMES] for own in SETS]):
        assert spelt(read(as_jsonl(rows(cells)), tag_names=NAMES)) == SETS


@pytest.mark.parametrize(
    "labels",
    [
        ["Billing, refunds", "Login", "Billing, refunds", "Post"],
        ["pay|refund", "pay|late", "web|login", "web|late"],
        ["very good", "good", "bad", "very bad"],
    ],
)
def test_a_separator_in_the_name_of_a_class_makes_no_second_label(read, labels):
    assert spelt(read(as_csv(rows(labels)))) == labels


def test_one_label_in_each_row_is_classification_in_any_form(read):
    labels = ["pay", "web", "post", "web"]
    single = [[label] for label in labels]
    lines = "".join(f"__label__{label} {TEXTS[n]}\n" for n, label in enumerate(labels))
    for file in (as_jsonl(rows(single)), as_csv(flags(single)), ("txt", lines)):
        data = read(file)
        assert (data.task.kind, spelt(data)) == ("classification", labels)


@pytest.mark.parametrize(
    ("records", "setting", "labels"),
    [
        (rows(["a", "b", "a/b", "b"]), {"label_separator": "/"}, [["a"], ["b"], ["a", "b"], ["b"]]),
        (rows(["a", "b", "a/b", "b"]), {"kind": "classification"}, ["a", "b", "a/b", "b"]),
        (rows(["3", "5", "3,5", "5"]), {"label_separator": ","}, [["3"], ["5"], ["3", "5"], ["5"]]),
        (rows(["a", "b", "a|b", ""]), {"blank_labels": "none"}, [["a"], ["b"], ["a", "b"], []]),
        (rows(["a", "b", "a|b", ""]), {"blank_labels": "unlabelled"}, [["a"], ["b"], ["a", "b"]]),
        (rows([["a"], ["b"], [], []]), {"kind": "multilabel"}, [["a"], ["b"], [], []]),
        (rows([["a"], ["b"], [], []]), {"kind": "classification"}, ["a", "b"]),
        (rows(["4.1", "25.00"] * 2), {"kind": "classification"}, ["4.1", "25.00"] * 2),
        (rows(["4.1", "25.00"] * 2), {"kind": "regression"}, [4.1, 25] * 2),
        (
            [row | {"queue": "ab"[row["id"] % 2]} for row in flags(SETS)],
            {"label_keys": "pay,post,web"},
            SETS,
        ),
    ],
)
def test_two_sound_readings_are_refused_and_the_named_setting_settles_them(
    read, records, setting, labels
):
    with pytest.raises(UserError, match=next(iter(setting))):
        read(as_csv(records))
    assert spelt(read(as_csv(records), **setting)) == labels


TAGGED = {
    "lists": as_jsonl([{"Words": WORDS, "labels": TAGS}]),
    "Python's lists": as_csv([{"tokens": list(WORDS), "ner_tags": TAGS}]),
    "NumPy's lists": as_csv([{"tokens": np.array(WORDS), "ner_tags": np.array(TAGS)}]),
    "spaces": as_csv([{"text": " ".join(WORDS), "labels": " ".join(TAGS)}]),
    "BMES": ("txt", "Ada B-PER\nByron E-PER\nleft O\nNew B-LOC\nYork E-LOC\n, O\nhappy O\n. O\n"),
    "doccano": as_jsonl([{"id": 1, "text": SENTENCE, "label": SPANS, "Comments": []}]),
    "doccano's relations": as_jsonl(
        rows(
            [[{"label": c, "start_offset": a, "end_offset": b} for a, b, c in SPANS]],
            "entities",
            [SENTENCE],
        )
    ),
    "Prodigy": as_jsonl(
        {
            "text": SENTENCE,
            "tokens": [{"text": "Ada", "start": 0, "end": 3, "id": 0}],
            "spans": [{"start": a, "end": b, "label": c} for a, b, c in spans],
            "answer": answer,
        }
        for spans, answer in ((SPANS, "accept"), ([(4, 14, "PER")], "reject"))
    ),
    "Label Studio": from_label_studio([SENTENCE], [STUDIO_SPANS]),
    "Label Studio's CSV": as_csv(rows([json.dumps(STUDIO_SPANS)], texts=[SENTENCE])),
    "spans with spaces": as_jsonl(rows([[(0, 10, "PER"), (14, 23, "LOC")]], texts=[SENTENCE])),
}


@pytest.mark.parametrize("form", TAGGED)
def test_every_form_of_entities_gives_the_same_tags(read, form):
    data = read(TAGGED[form])
    assert (data.train.texts, data.train.labels) == ([WORDS], ["\t".join(TAGS)])


def test_a_middle_tag_is_read_and_written_back(read, tmp_path):
    data = read(("txt", "a B-X\nb M-X\nc E-X\nd S-Y\ne O\n"))
    assert data.train.labels == ["B-X\tI-X\tI-X\tB-Y\tO"]
    written = kind_of(data.task).write(tmp_path / "out", data.train, data.train.labels)
    assert written.read_text().split()[2::3] == ["B-X", "M-X", "E-X", "S-Y", "O"]


def test_numbered_tags_follow_the_names_that_datasets_stores(read):
    import pyarrow as pa
    from pyarrow import parquet

    names = sorted(set(TAGS))
    about = {"info": {"features": {"ner_tags": {"feature": {"names": names}}}}}
    table = pa.Table.from_pylist([{"tokens": WORDS, "ner_tags": list(map(names.index, TAGS))}])
    table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
    parquet.write_table(table, stream := io.BytesIO())
    assert read(("parquet", stream.getvalue())).train.labels == ["\t".join(TAGS)]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 9, "PER"), (4, 14, "LOC")], "overlaps"),
        ([(25, 99, "PER")], "no words in the text"),
        ([STUDIO_SPANS[0] | {"start": 4}], "points at 'Byron'"),
        (["PER"], "not a list of spans"),
    ],
)
def test_spans_that_do_not_fit_are_named_or_skipped(read, spans, message):
    file = as_jsonl(rows([SPANS, spans, []], texts=[SENTENCE, SENTENCE, "Nobody left"]))
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        read(file)
    assert read(file, skip_bad_records=True).train.labels == ["\t".join(TAGS), "O\tO"]


def test_two_columns_of_entities_are_shown_and_one_must_be_chosen(read):
    file = "tsv", "1\tOslo\tB-ORG\tB-LOC\n2\tBank\tI-ORG\tO\n\n1\tshut\tO\tO\n"
    with pytest.raises(UserError, match=r"3 \(B-ORG.* and 4 \(B-LOC.*label_key"):
        read(file)
    assert read(file, label_key=3).train.labels == ["B-ORG\tI-ORG", "O"]


def test_a_word_in_each_record_is_not_learnt_as_classes(read):
    with pytest.raises(UserError, match="a word and its tag in each row"):
        read(as_jsonl(rows(TAGS, texts=WORDS)))


def test_the_commands_settings_reach_a_task_unless_it_has_its_own(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("text,a,b\ncafé,1,x\nbroken\nthé,2,y\n", encoding="cp1252")
    files = {"train": path, "dev": path}
    tasks = {"first": files, "second": files | {"label_key": "b"}}
    shared = {"encoding": "cp1252", "skip_bad_records": True, "label_key": "a"}
    data = load_data(load_settings(tasks=[], extra_tasks=tasks, **shared))
    assert data["first"].train.texts == [("café",), ("thé",)]
    assert (data["first"].task.classes, data["second"].task.classes) == (("1", "2"), ("x", "y"))
