"""The reader of a user's own labelled files."""

import json

import pytest

from data_utils.readers.labelled import LabelledColumns, read_labelled_sets
from data_utils.support.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(rows, **columns):
        path = tmp_path / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
        path.write_text(
            rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)), encoding="utf-8"
        )
        return read_labelled_sets([path], LabelledColumns(**columns))[0]

    return read


def with_labels(*labels):
    return [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]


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
    assert found.texts == [tuple(f"my {key}" for key in keys)]


def test_other_columns_are_listed_and_can_be_named(read):
    rows = "review,stars\n" + '"Good, really",5\nNA,1\n'
    with pytest.raises(UserError, match=r"Its keys are: review, stars\. Set text_keys"):
        read(rows)
    found = read(rows, text_keys="review", label_key="stars", regression=True)
    assert (found.texts, found.labels, found.classes) == (
        [("Good, really",), ("NA",)],
        [5.0, 1.0],
        None,
    )


@pytest.mark.parametrize(
    ("written", "labels", "classes"),
    [
        (["spam", "ham ", "Spam.", "spam"], ["spam", "ham", "spam", "spam"], ["ham", "spam"]),
        ([1, 0.0, "1.0"], ["1", "0", "1"], ["0", "1"]),
        ([True, False], ["true", "false"], ["false", "true"]),
        ([-1, 1, "+1"], ["-1", "1", "1"], ["-1", "1"]),
        ([0.5, -1, 2], [0.5, -1.0, 2.0], None),
    ],
)
def test_labels_are_classes_unless_they_have_fractions(read, written, labels, classes):
    found = read(with_labels(*written))
    assert (found.labels, found.classes) == (labels, classes)


def test_unlabelled_rows_are_dropped_and_reported(read, caplog):
    rows = with_labels(0, -1, "-", "", None, 1)
    found = read(rows)
    assert (found.texts, found.dropped) == ([("text 0",), ("text 5",)], [2, 3, 4, 5])
    assert "dropped 4 unlabelled row(s), the first at line 2" in caplog.text
    assert read(rows, unlabelled=["-"]).classes == ["-1", "0", "1"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_labels(0.5, 1.5, "n/a"), "line 3: the label 'n/a' is no number"),
        (with_labels("0,5", "1,5"), "line 1: the label '0,5' is no number"),
        (with_labels("a", ["a", "b"]), "line 2.*one class or number"),
        ([{"text": "", "label": "a"}], "'text' is empty in every row"),
        (with_labels(-1, -1), "no row of .* has a label"),
        ([*with_labels("a"), {"text": None, "label": "b"}], "line 2: 'text' is None, not text"),
    ],
)
def test_a_bad_row_is_named(read, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows)


@pytest.mark.parametrize(
    ("written", "classes", "warning"),
    [
        ([1, 0, "N/A"], ["0", "1"], "line 3 with the label 'N/A'"),
        (["TRUE", "FALSE", "NULL"], ["FALSE", "TRUE"], "line 3 with the label 'NULL'"),
        ([1, -1, "nan"], ["-1", "1"], "line 3 with the label 'nan'"),
        ([1, 0, "unsure"], ["0", "1", "unsure"], "line 3: 'unsure' is read as a class"),
        (["EU", "ASIA", "NA"], ["ASIA", "EU", "NA"], "line 3: 'NA' is read as a class"),
    ],
)
def test_a_gap_never_becomes_a_class_in_silence(read, caplog, written, classes, warning):
    assert read(with_labels(*written)).classes == classes
    assert warning in caplog.text
    caplog.clear()
    assert len(read(with_labels(*written), unlabelled=[]).classes) == 3
    assert caplog.text == ""


@pytest.fixture
def read_sets(tmp_path):
    def read_sets(*files):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(files))]
        for path, rows in zip(paths, files, strict=True):
            path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        return read_labelled_sets(paths, LabelledColumns())

    return read_sets


@pytest.mark.parametrize(
    ("train", "dev", "targets"),
    [
        (["Not Spam", "Spam"], ["spam.", "not_spam"], [1, 0]),
        ([-1, 1], [-1, -1], [0, 0]),
        ([0, 1], [-1, 1], [1]),
        ([0.5, 2], [-1, 3], [-1.0, 3.0]),
    ],
)
def test_the_first_file_settles_what_the_labels_of_the_others_mean(read_sets, train, dev, targets):
    first, second = read_sets(with_labels(*train), with_labels(*dev))
    assert (second.targets, second.classes) == (targets, first.classes)


def test_files_that_do_not_belong_together_are_refused(read_sets):
    with pytest.raises(
        UserError, match=r"1\.jsonl, line 2: 'hamm' is no label in .*0\.jsonl\. Did you mean 'ham'"
    ):
        read_sets(with_labels("spam", "ham"), with_labels("spam", "hamm"))
    with pytest.raises(UserError, match="only one holds pairs"):
        read_sets(with_labels("spam"), [{"text1": "a", "text2": "b", "label": "spam"}])
