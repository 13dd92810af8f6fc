"""The reader of a user's own labelled files."""

import json
from types import SimpleNamespace

import pytest

from data_utils.readers.annotations import read_table
from data_utils.readers.labelled import read_labelled
from data_utils.readers.options import TaskReading
from data_utils.support.errors import UserError


@pytest.fixture
def read_sets(tmp_path):
    def read_sets(*files, ends_in_test=False, **settings):
        columns, tables = TaskReading(**settings), []
        for number, rows in enumerate(files):
            is_csv = isinstance(rows, str)
            path = tmp_path / f"{number}.{'csv' if is_csv else 'jsonl'}"
            path.write_text(rows if is_csv else "\n".join(map(json.dumps, rows)), encoding="utf-8")
            tables.append(read_table(path, columns, columns.label_key))
        reading = read_labelled(tables, columns, ends_in_test=ends_in_test, single_label=True)
        return [
            SimpleNamespace(
                **reading._asdict(),
                rows=table.rows,
                targets=[row.label for row in table.rows if row.label is not None],
            )
            for table in tables
        ]

    return read_sets


@pytest.fixture
def read(read_sets):
    return lambda rows, **settings: read_sets(rows, **settings)[0]


def with_labels(*labels, key="label"):
    return [{"text": f"text {number}", key: label} for number, label in enumerate(labels)]


def labels_of(found):
    return [found.classes[target] for target in found.targets] if found.classes else found.targets


@pytest.mark.parametrize(
    "keys",
    [
        ("text",),
        ("Sentence",),
        ("premise", "hypothesis"),
        ("query", "title"),
        ("sentence_1", "sentence_2"),
    ],
)
def test_plain_columns_are_found_in_their_natural_order(read, keys):
    found = read([{"id": 7, "label": "x", **{key: f"my {key}" for key in reversed(keys)}}])
    assert found.rows[0].texts == tuple(f"my {key}" for key in keys)


def test_the_only_text_and_the_only_other_column_need_no_names(read):
    found = read(
        "Ticket ID,Message,Queue\n7,My card was charged twice,pay\n8,I cannot log in,web\n"
    )
    assert (found.text_keys, labels_of(found)) == (["Message"], ["pay", "web"])


def test_other_columns_are_listed_and_can_be_named(read):
    rows = "review,stars\n" + '"Good, really",5\nNA,1\n'
    with pytest.raises(UserError, match=r"Its keys are: review, stars\. Set text_keys"):
        read(rows)
    found = read(rows, text_keys="review", label_key="stars", regression=True)
    assert [row.texts for row in found.rows] == [("Good, really",), ("NA",)]
    assert (found.targets, found.classes) == ([5.0, 1.0], None)


@pytest.mark.parametrize(
    ("key", "cell", "setting"),
    [
        ("reply", "we sent you parcel {}", "text_keys"),
        ("Subject", "Order {}", "text_keys"),
        ("target", "{}", "label_key"),
    ],
)
def test_a_column_that_may_matter_is_never_dropped_in_silence(read, key, cell, setting):
    rows = [row | {key: cell.format(n)} for n, row in enumerate(with_labels(*"abab", key="class"))]
    with pytest.raises(UserError, match=f"{key}.*{setting}"):
        read(rows)
    assert read(rows, text_keys="text", label_key="class").classes == ["a", "b"]


def test_dates_and_long_names_of_classes_are_no_second_text(read):
    rows = [
        row | {"at": f"Mon Jan {n} 10:00 2020", "about": "one of the two classes"}
        for n, row in enumerate(with_labels(*"abab"))
    ]
    assert read(rows).text_keys == ["text"]


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (["spam", "ham ", "Spam.", "spam"], ["spam", "ham", "spam", "spam"]),
        ([1, 0.0, "1.0"], ["1", "0", "1"]),
        ([True, False], ["true", "false"]),
        ([-1, 1, "+1"], ["-1", "1", "1"]),
        ([-1, 0, 1], ["-1", "0", "1"]),
        ([-2, -1, 2], ["-2", "-1", "2"]),
        (["\u22121", "\uff10", "1", "#DIV/0!"], ["-1", "0", "1"]),
        (["+", "-"], ["+", "-"]),
        (["racism", "none"], ["racism", "none"]),
        ([["a"], ["b"], [], [0]], ["a", "b", "0"]),
        (["yes", "-", "", None, -1, "no"], ["yes", "no"]),
        ([1, "N/A", 0, "nan", "-"], ["1", "0"]),
        (["TRUE", "NULL", "FALSE"], ["TRUE", "FALSE"]),
        (["401.9", "250.00", "038.9", "250.0"], ["401.9", "250.00", "038.9", "250.0"]),
        (list(range(30)), list(map(str, range(30)))),
        ([0.5, "n/a", -1, -2], [0.5, -1.0, -2.0]),
        ([1, 1.5, 2] * 3, [1.0, 1.5, 2.0] * 3),
        ([1208.65, 17.5, 9000], [1208.65, 17.5, 9000.0]),
    ],
)
def test_plain_labels_are_read(read, written, labels):
    assert labels_of(read(with_labels(*written))) == labels


def test_a_columns_name_can_make_it_plain(read):
    assert read(with_labels(*range(20, 80, 3), key="score")).classes is None
    assert read(with_labels(1, 2, 5, key="score")).classes == ["1", "2", "5"]
    assert read(with_labels("4.1", "25.00", key="class")).classes == ["25.00", "4.1"]


@pytest.mark.parametrize(
    ("written", "setting", "readings"),
    [
        (["yes", "no", "N/A"], "unlabelled", [(["n/a"], 2), ([], 3)]),
        (["EU", "ASIA", "NA"], "unlabelled", [(["NA"], 2), ([], 3)]),
        ([0, 1, 2, -1.0], "unlabelled", [(["-1"], 3), ([], 4)]),
        ([0, 1] * 20 + [-1], "unlabelled", [(["-1"], 2), ([], 3)]),
        ([0, 1] * 20 + ["unsure"], "unlabelled", [(["unsure"], 2), ([], 3)]),
        ([401.9, 250.01, 428.0] * 3, "regression", [(True, 0), (False, 3)]),
        (list(range(20, 80, 3)), "regression", [(True, 0), (False, 20)]),
    ],
)
def test_labels_with_two_sound_readings_are_refused_until_a_setting_says(
    read, written, setting, readings
):
    with pytest.raises(UserError, match=f"Set {setting}"):
        read(with_labels(*written))
    for value, classes in readings:
        assert len(read(with_labels(*written), **{setting: value}).classes or []) == classes


def test_a_spreadsheets_total_is_no_example(read):
    rows = "text,price\nred car,1200.5\nblue car,900.5\n,2101\nTotal,2101\n"
    assert read(rows).targets == [1200.5, 900.5]


def test_a_rejected_label_is_never_learnt(read):
    answers = ["accept", "reject", "ignore", "accept"]
    rows = [
        row | {"answer": answers[n], "_task_hash": n} for n, row in enumerate(with_labels(*"abcd"))
    ]
    assert labels_of(read(rows)) == ["a", "d"]
    one_question = [row | {"label": "SPAM"} for row in rows]
    with pytest.raises(UserError, match="label_key: answer"):
        read(one_question)
    assert labels_of(read(one_question, label_key="answer")) == ["accept", "reject", "accept"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_labels(0.5, 1.5, "high"), "line 3: the label 'high' is not a number"),
        (with_labels("0,5", "1,5"), "line 1: the label '0,5' is not a number"),
        (with_labels("1 200", "$35", "7%"), "line 1: the label '1 200' is not a number"),
        (with_labels("a", ["a", "b"]), "line 2.*one class or number"),
        ([{"text": "", "label": "a"}], "'text' is empty in every row"),
        (with_labels(-1, -1), "only rows with no label"),
        ([*with_labels("a"), {"text": None, "label": "b"}], "line 2: 'text' is None, not text"),
    ],
)
def test_a_bad_row_is_named(read, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows)


@pytest.mark.parametrize(
    ("train", "dev", "targets"),
    [
        (["Not Spam", "Spam"], ["spam.", "not_spam"], [1, 0]),
        ([-1, 1], [-1, -1], [0, 0]),
        ([0, 1], [-1, 1], [1]),
        ([-0.5, 2], [-1, 3], [-1.0, 3.0]),
    ],
)
def test_the_first_file_settles_what_the_labels_of_the_others_mean(read_sets, train, dev, targets):
    first, second = read_sets(with_labels(*train), with_labels(*dev))
    assert (second.targets, second.classes) == (targets, first.classes)


def test_a_test_file_of_minus_ones_has_no_labels_even_where_that_is_a_class(read_sets):
    _, test = read_sets(with_labels(-1, 0, 1), with_labels(-1, -1), ends_in_test=True)
    assert (len(test.rows), test.targets) == (2, [])


def test_files_that_do_not_belong_together_are_refused(read_sets):
    with pytest.raises(UserError, match=r"1\.jsonl, line 2: 'hamm'.*0\.jsonl\. Did you mean 'ham'"):
        read_sets(with_labels("spam", "ham"), with_labels("spam", "hamm"))
    with pytest.raises(UserError, match="only one holds pairs"):
        read_sets(with_labels("spam"), [{"text1": "a", "text2": "b", "label": "spam"}])
