"""One reading of a task's file is taken and reported. Two are refused. No row goes missing."""

import csv
import json
import random
import re

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from backbones.kinds import kind_from, kind_of
from data_utils.readers import table
from data_utils.support.errors import UserError
from glue_eval import load_settings
from glue_eval.reading.data import load_data

TEXTS = [f"parcel {number} has not come so far" for number in range(24)]
QUEUES = ["pay", "web", "post"] * 8


def save(path, rows):
    """Write a header and rows in the format of the suffix. JSON also takes records as they are."""
    header, *body = rows
    records = (
        rows if isinstance(header, dict) else [dict(zip(header, row, strict=True)) for row in body]
    )
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records), "utf-8")
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


def table_of(**columns):
    return [["text", *columns], *map(list, zip(TEXTS, *columns.values(), strict=True))]


@pytest.fixture
def read(tmp_path):
    def read(rows, suffix=".csv", dev=None, **settings):
        path = save(tmp_path / f"rows{suffix}", rows)
        task = {"train": path, "dev": save(tmp_path / "dev.csv", dev) if dev else path}
        return load_data(load_settings(tasks=[], extra_tasks={"mine": task}, **settings))["mine"]

    return read


def labels(data):
    return list(map(kind_of(data.task).spell, data.train.labels))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet"])
def test_rows_in_equal_rows_used_plus_rows_counted(read, suffix):
    for seed in range(12):
        dice = random.Random(seed)
        words = ["text", "label", "naïve,", '"so"', "a;b", "two\nlines", "中文", "|", "7"]
        texts = [" ".join(["it", *dice.choices(words, k=5), str(number)]) for number in range(30)]
        rows = [
            [dice.choice([text] * 4 + ["", "\u200b"]), dice.choice(["a", "b", ""])]
            for text in texts
        ]
        rows += [["the first class", "a"], ["the second class", "b"]]
        order = dice.choice([1, -1])
        data = read([row[::order] for row in [["text", "label"], *rows]], suffix)

        with_text = [row for row in rows if row[0].strip("\u200b")]
        used = [
            [text, label] for (text,), label in zip(data.train.texts, labels(data), strict=True)
        ]
        assert used == [row for row in with_text if row[1]]
        assert data.unlabelled.texts == [(text,) for text, label in with_text if not label]
        counted = re.search(r"has (\d+) rows: ([^;]*)", data.summary)
        assert int(counted[1]) == sum(map(int, re.findall(r"\d+", counted[2]))) == len(rows)
        assert len(used) + data.train.skipped == len(rows)


def test_the_reading_is_logged_in_one_line(read, caplog):
    caplog.set_level("INFO")
    read(
        [
            ["ticket", "message", "queue"],
            *([f"T{n}", text, QUEUES[n] * (n > 1)] for n, text in enumerate(TEXTS)),
        ]
    )
    assert (
        "mine: text: message; label: queue; classification; 3 classes (pay, post, web); "
        "rows.csv has 24 rows: 22 used, 2 with no label"
    ) in caplog.text


@pytest.mark.parametrize(
    "others",
    [
        {"topic_id": [1, 2] * 12},
        {"score": [1, 2, 3, 4] * 6},
        {"owner": ["kim@example.com", "lee@example.com"] * 12},
        {"is_new": [0, 1] * 12, "is_big": [1, 1, 0, 0] * 6},
    ],
)
def test_two_possible_label_columns_are_refused(read, others):
    with pytest.raises(UserError, match=f"queue, {next(iter(others))}.*label_key"):
        read(table_of(queue=QUEUES, **others))
    assert labels(read(table_of(queue=QUEUES, **others), label_key="queue")) == QUEUES


def test_columns_that_cannot_be_the_label_need_no_setting(read):
    others = {
        "day": ["2024-05-01", "2024-05-02"] * 12,
        "state": ["done"] * 24,
        "queue_id": [1, 2, 3] * 8,
    }
    assert labels(read(table_of(queue=QUEUES, **others))) == QUEUES


@pytest.mark.parametrize(
    ("key", "cells"),
    [
        ("operating_unit", list(map(str, range(1, 13))) * 2),
        ("label", ["++", "-", "--"] * 8),
        ("answer", ["accept", "reject"] * 12),
    ],
)
def test_these_are_classes(read, key, cells):
    assert labels(read(table_of(**{key: cells}))) == cells


@pytest.mark.parametrize(
    ("cells", "setting"),
    [
        (["0.9", "1.1", "1.10"] * 8, {"kind": "classification"}),
        (["IT", "it", "hr"] * 8, {"case_sensitive": True}),
        (["None", "1", "2"] * 8, {"unlabelled": []}),
    ],
)
def test_classes_are_not_merged_or_dropped_unasked(read, cells, setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        read(table_of(label=cells))
    assert labels(read(table_of(label=cells), **setting)) == cells


def test_a_grade_with_a_minus_is_another_class(read):
    with pytest.raises(UserError, match="'A-' is not a label"):
        read(table_of(label=["A", "B"] * 12), dev=table_of(label=["A-", "B"] * 12))


def test_several_labels_in_lines_mixed_separators_repeated_columns_or_rows(read):
    sets = [["pay"], ["web"], ["pay", "web"], ["post"], ["post", "web"], ["pay", "post"]] * 4
    mixed = [(";" if at % 2 else ", ").join(names) for at, names in enumerate(sets)]
    repeated = [
        ["text", "Tag", "Tag"],
        *([text, *names, ""][:3] for text, names in zip(TEXTS, sets, strict=True)),
    ]
    for rows in (table_of(label=list(map("\n".join, sets))), table_of(label=mixed), repeated):
        assert labels(read(rows)) == sets
    long = [
        ["text", "label"],
        *([text, name] for text, names in zip(TEXTS, sets, strict=True) for name in names),
    ]
    with pytest.raises(UserError, match="kind to multilabel"):
        read(long)
    assert labels(read(long, kind="multilabel")) == sets


def test_a_formula_with_no_result_is_refused_only_where_it_is_read(read):
    rows = table_of(label=QUEUES, size=["=LEN(A2)"] * 24)
    assert labels(read(rows, ".xlsx")) == QUEUES
    with pytest.raises(UserError, match="row 2: 'size' holds a formula"):
        read(rows, ".xlsx", label_key="size")


def test_a_text_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_TEXT_CHARS", len(TEXTS[0]))
    with pytest.raises(UserError, match=r"line 12: 'text' has 29 characters, and the limit is 28"):
        read(table_of(label=QUEUES))


def test_qualtrics_further_header_rows_are_no_classes(read):
    header, *rows = table_of(label=QUEUES)
    ids = [json.dumps({"ImportId": name}) for name in header]
    assert labels(read([header, ["What happened?", "Which team?"], ids, *rows])) == QUEUES


VOTES = [["pay", "pay", "web"], ["pay", "web", "web"], ["pay", "web"], ["post"]]


def label_studio(control):
    def annotation(vote):
        value = {control: [vote] if control == "choices" else [[vote]]}
        return {"result": [{"from_name": "team", "value": value}]}

    return [
        {"data": {"text": text, "label": "imported"}, "annotations": list(map(annotation, votes))}
        for text, votes in zip(TEXTS, VOTES, strict=False)
    ]


EXPORTS = {
    "Label Studio": label_studio("choices"),
    "Label Studio's taxonomy": label_studio("taxonomy"),
    "Label Studio's JSON-MIN": [
        {"id": at, "annotation_id": 1, "annotator": who, "text": TEXTS[at], "team": vote}
        for at, votes in enumerate(VOTES)
        for who, vote in enumerate(votes)
    ],
    "Prodigy": [
        {"_task_hash": at, "text": TEXTS[at], "options": [], "accept": [vote], "answer": "accept"}
        for at, votes in enumerate(VOTES)
        for vote in votes
    ],
    "Argilla": [
        {
            "text": text,
            "team.responses": ["web", "web", *votes],
            "team.responses.status": ["discarded", "draft"] + ["submitted"] * len(votes),
        }
        for text, votes in zip(TEXTS, VOTES, strict=False)
    ],
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_the_majority_of_annotators_counts_and_a_tie_is_left_out(read, tool):
    data = read(EXPORTS[tool], ".json")
    assert labels(data) == ["pay", "web", "post"]
    assert "1 on which the annotators disagree" in data.summary


def test_an_imported_label_does_not_outrank_the_annotators(read):
    rows = table_of(
        id=range(24),
        annotation_id=range(24),
        annotator=[1] * 24,
        label=["a", "b"] * 12,
        team=QUEUES,
    )
    with pytest.raises(UserError, match=r"label, team.*label_key"):
        read(rows)


def entities_in(data):
    pairs = zip(data.train.texts, data.train.labels, strict=True)
    return [
        [word for word, tag in zip(words, tags.split("\t"), strict=True) if tag != "O"]
        for words, tags in pairs
    ]


@pytest.mark.parametrize("shift", [0, 2])
def test_offsets_count_characters_or_utf16_units(read, shift):
    rows = [{"text": "🙂🙂 Ada met us", "label": [[3 + shift, 6 + shift, "PER"]], "Comments": []}]
    assert entities_in(read(rows, ".jsonl")) == [["Ada"]]


def test_a_span_that_cuts_a_word_stays_as_it_was_marked(read):
    rows = [
        {"text": f"{city}{case} asun", "label": [[0, len(city), "LOC"]]}
        for city, case in [("Oulu", "ssa"), ("Pori", "ssa"), ("Oulu", "sta")]
    ]
    data = read(rows, ".jsonl")
    assert entities_in(data) == [["Oulu"], ["Pori"], ["Oulu"]]
    kept = kind_from(json.loads(json.dumps(kind_of(data.task).describe(32))))
    assert kept.texts_of(["Kemissa asun"]) == ("Kemi", "ssa", "asun")
    # A lone slip changes how no other text is cut.
    data = read(rows[:1], ".jsonl")
    assert (entities_in(data), kind_of(data.task).texts_of(["Kemissa"])) == (
        [["Oulu"]],
        ("Kemissa",),
    )


@pytest.mark.parametrize("name", ["all", "glue", "RTE"])
def test_a_file_may_have_a_reserved_name(tmp_path, name):
    path = save(tmp_path / f"{name}.csv", table_of(label=QUEUES))
    assert list(load_data(load_settings(extra_tasks=[path]))) == [f"{name}-task"]


@pytest.mark.parametrize("line", ["{} 0 {} 1\n", "{}\tQ0\t{}\t1\n"])
def test_trec_judgements_are_read_and_a_query_does_not_find_itself(tmp_path, line):
    texts = {"q": "red fox", "a": "red hen", "b": "blue whale"}
    save(tmp_path / "corpus.jsonl", [["_id", "text"], *texts.items()])
    save(tmp_path / "queries.jsonl", [["_id", "text"], ["q", "red fox"]])
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text(line.format("q", "a"), "utf-8")
    data = load_data(load_settings(extra_tasks={"mine": tmp_path}))["mine"]
    assert data.dev["mine"].labels == [{"a": 1}]
    bm25 = kind_of(data.task).references(data)["bm25"]
    assert bm25(data.dev["mine"], []) == [{"fused": ["a"]}]
