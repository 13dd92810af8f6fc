"""Reading GLUE's files in each layout, and fetching them."""

import csv
import gzip
import json
import shutil

import pyarrow as pa
import pytest
from pyarrow import parquet

from data_utils.support.errors import UserError
from glue_eval import load_settings
from glue_eval.harness import check
from glue_eval.reading.data import load_data
from mock_hub import MockHub

HEADER = "index\tsentence1\tsentence2\tlabel\n"
ROWS = [
    ('"Stop, he said.', "NA", "entailment"),
    ('It ended."', 'A "café"', "not_entailment"),
    ("null", "", "entailment"),
]
RTE = HEADER + "".join(f"{n}\t{a}\t{b}\t{label}\n" for n, (a, b, label) in enumerate(ROWS))
TEXTS, LABELS = [row[:2] for row in ROWS], [0, 1, 0]


def put(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def put_parquet(path, labels, names=None, texts=TEXTS):
    table = pa.table(
        {"sentence1": [a for a, _ in texts], "sentence2": [b for _, b in texts], "label": labels}
    )
    if names:
        about = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path)


def read(folder, task="rte", **settings):
    return load_data(
        load_settings(**{"data_dir": folder, "tasks": task, "max_epochs": 0} | settings)
    )[task]


@pytest.mark.parametrize(
    ("task", "train", "dev", "test"),
    [
        ("cola", 8551, [1043], [1063]),
        ("sst2", 67349, [872], [1821]),
        ("mrpc", 3668, [408], [1725]),
        ("stsb", 5749, [1500], [1379]),
        ("rte", 2490, [277], [3000]),
        ("wnli", 635, [71], [146]),
        ("qnli", 320, [5463], [5463]),
        ("qqp", 320, [9], [9]),
        ("mnli", 480, [1, 1], [1, 1, 1104]),
    ],
)
def test_the_real_files_give_every_row(real_data, task, train, dev, test):
    data = read(real_data / "glue", task, max_epochs=1, submission=True)
    assert data.train_rows == train
    assert [len(split.labels) for split in data.dev.values()] == dev
    assert [len(split.texts) for split in data.test.values()] == test
    assert bool(data.notes) == (
        task in ("qnli", "qqp", "mnli")
    )  # of which only samples are at hand


def test_the_real_parquet_files_equal_the_originals(real_data):
    original, hub = (
        read(real_data / name, "sst2", max_epochs=1, submission=True)
        for name in ("glue", "glue-hub")
    )
    assert (hub.train.digest, hub.dev["sst2"].digest) == (
        original.train.digest,
        original.dev["sst2"].digest,
    )
    assert hub.test["SST-2"].texts == original.test["SST-2"].texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("RTE/dev.tsv", RTE),
        ("RTE/dev.tsv", "\ufeff" + RTE.replace("\n", "\r\n").rstrip()),
        ("RTE/dev.tsv", RTE.encode("utf-16")),
        ("RTE/dev.tsv", "My copy\t\t\n\n" + RTE.replace("\n", "\t\n\n")),
        (
            "RTE/dev.tsv",
            RTE.replace("not_entailment", " Not Entailment ").replace("label", "Label"),
        ),
        ("rte/validation.tsv.gz", gzip.compress(RTE.encode())),
        (
            "rte/val.jsonl",
            "\n".join(json.dumps({"premise": a, "hypothesis": b, "label": c}) for a, b, c in ROWS),
        ),
    ],
    ids=["plain", "windows", "utf-16", "title and blanks", "spelling", "gzip", "json lines"],
)
def test_variants_of_a_file_give_the_same_rows(tmp_path, name, content):
    put(tmp_path, name, content)
    split = read(tmp_path).dev["rte"]
    assert (split.texts, split.labels) == (TEXTS, LABELS)


@pytest.mark.parametrize("options", [{}, {"quoting": csv.QUOTE_ALL}, {"delimiter": ";"}])
def test_a_file_saved_again_with_csv_quoting(tmp_path, options):
    (tmp_path / "RTE").mkdir()
    rows = [*ROWS, ("two\nlines", "a\ttab", "entailment")]
    with (tmp_path / "RTE/dev.tsv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **{"delimiter": "\t"} | options).writerows(
            [("sentence1", "sentence2", "label"), *rows]
        )
    assert read(tmp_path).dev["rte"].texts == [row[:2] for row in rows]


def test_two_stray_quotation_marks_do_not_merge_rows(tmp_path):
    put(tmp_path, "RTE/dev.tsv", HEADER + '0\t"One\tb\tentailment\n1\ttwo"\tb\tentailment\n')
    assert read(tmp_path).dev["rte"].texts == [('"One', "b"), ('two"', "b")]


def test_columns_move_between_splits_and_cola_has_no_header(toy_glue):
    for name, data in load_data(load_settings(data_dir=toy_glue, submission=True)).items():
        assert data.train_rows == 48, name
        for split in [data.train, *data.dev.values(), *data.test.values()]:
            assert [texts[-1].split()[0] for texts in split.texts[:2]] == ["red", "green"], name


def test_short_and_unlabelled_rows_are_skipped_and_reported(tmp_path):
    put(tmp_path, "RTE/dev.tsv", RTE + "3\tcut off\n4\ta\tb\t-\n")
    data = read(tmp_path)
    assert (data.dev["rte"].texts, data.dev["rte"].skipped) == (TEXTS, 2)
    assert data.notes == [
        "RTE: skipped 1 row(s) of dev.tsv with the wrong number of columns, the first at line 5.",
        "RTE: skipped 1 row(s) of dev.tsv with no label, the first at line 6.",
        "RTE: dev.tsv gives 3 row(s), not the official 277.",
    ]


def test_a_test_set_loses_no_row_and_is_put_in_index_order(tmp_path):
    put(tmp_path, "RTE/dev.tsv", RTE)
    put(tmp_path, "RTE/test.tsv", "index\tsentence1\tsentence2\n1\tc\td\n0\ta\tb\n")
    assert read(tmp_path, submission=True).test["RTE"].texts == [("a", "b"), ("c", "d")]
    put(tmp_path, "RTE/test.tsv", "index\tsentence1\tsentence2\n0\ta\n1\tc\td\n")
    with pytest.raises(UserError, match=r"test\.tsv, line 2"):
        read(tmp_path, submission=True)


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("rte", "index\tsentence1\tsentence2\n0\ta\tb\n", "no column of labels.*test set"),
        ("rte", HEADER + "0\ta\tb\t-1\n", "only rows with no label"),
        ("rte", HEADER + "0\ta\tb\tmaybe\n", "line 2: 'maybe' is not a label of RTE"),
        ("rte", "x\ty\tlabel\na\tb\t0\n", "Its keys are: x, y, label"),
        ("rte", HEADER + "0\ta\tb\t0\n1\ta\n2\tb\n", "line 3: 2 row.* do not have 4 columns"),
        ("rte", "", "holds no rows"),
        ("rte", RTE.encode("latin-1"), "line 3.*encoding"),
        ("stsb", HEADER + "0\ta\tb\t3,8\n", "line 2: the label '3,8' is not a number"),
        ("stsb", HEADER + "0\ta\tb\t3800\n", "line 2.*from 0 to 5"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, task, content, message):
    put(tmp_path, f"{task}/dev.tsv", content)
    with pytest.raises(UserError, match=message):
        read(tmp_path, task)


def test_the_encoding_setting_mends_a_legacy_file(tmp_path):
    put(tmp_path, "RTE/dev.tsv", RTE.encode("latin-1"))
    assert read(tmp_path, encoding="latin-1").dev["rte"].texts == TEXTS


def test_label_numbers_follow_the_names_in_the_file(tmp_path):
    put_parquet(
        tmp_path / "rte/validation-00000-of-00001.parquet",
        [1, 0, 1],
        ["not_entailment", "entailment"],
    )
    assert read(tmp_path).dev["rte"].labels == LABELS


def test_bare_label_numbers_follow_the_hub_with_a_note_or_else_the_setting(tmp_path):
    put_parquet(tmp_path / "rte/dev.parquet", [1, 0, 1])
    data = read(tmp_path)
    assert data.dev["rte"].labels == [1, 0, 1]
    assert "0 entailment, 1 not_entailment" in data.notes[0]
    assert (
        read(tmp_path, file_labels={"RTE": "not_entailment,entailment"}).dev["rte"].labels == LABELS
    )


def test_shards_are_joined_and_a_missing_one_is_noticed(tmp_path):
    put_parquet(tmp_path / "rte/validation-00000-of-00002.parquet", LABELS[:1], texts=TEXTS[:1])
    with pytest.raises(UserError, match="one of 2"):
        read(tmp_path)
    put_parquet(tmp_path / "rte/validation-00001-of-00002.parquet", LABELS[1:], texts=TEXTS[1:])
    assert read(tmp_path).dev["rte"].texts == TEXTS


def test_check_needs_no_model_and_only_the_files_that_will_be_read(toy_glue):
    (toy_glue / "RTE/train.tsv").unlink()
    shutil.rmtree(toy_glue / "diagnostic")
    check(load_settings(data_dir=toy_glue, max_epochs=0))
    with pytest.raises(UserError, match=r"has no RTE/train\.tsv"):
        check(load_settings(data_dir=toy_glue))
    with pytest.raises(UserError, match=r"has no diagnostic/diagnostic\.tsv"):
        check(load_settings(data_dir=toy_glue, max_epochs=0, submission=True))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "served/datasets/nyu-mll/glue"
    put_parquet(
        folder / "rte/validation-00000-of-00001.parquet", LABELS, ["entailment", "not_entailment"]
    )
    for name in (
        "validation_matched",
        "validation_mismatched",
        "test_matched",
        "test_mismatched",
        "../ax/test",
    ):
        labels = [-1] * 3 if "test" in name else [0, 1, 2]
        put_parquet(folder / f"mnli/{name}-00000-of-00001.parquet", labels, texts=[(name, "b")] * 3)
    with MockHub(tmp_path / "served") as mock:
        mock.patch(monkeypatch)
        yield mock


def test_with_no_folder_the_files_come_from_the_hub_once(hub, tmp_path):
    data = read(None, "mnli", cache_dir=tmp_path, submission=True)
    assert [split.labels for split in data.dev.values()] == [[0, 1, 2]] * 2
    assert list(data.test) == ["MNLI-m", "MNLI-mm", "AX"]
    assert hub.gets() == 5
    hub.requests.clear()
    read(None, "mnli", cache_dir=tmp_path, submission=True)
    assert hub.requests == []


def test_a_corrupt_download_is_fetched_again(hub, tmp_path):
    hub.corrupt(".parquet", times=1)
    assert read(None, cache_dir=tmp_path).dev["rte"].texts == TEXTS
    assert hub.gets() == 2


@pytest.mark.parametrize("fault", ["fail", "corrupt"])
def test_a_failed_download_names_the_flag_that_avoids_it(hub, tmp_path, fault):
    getattr(hub, fault)(".parquet")
    with pytest.raises(UserError, match="--data-dir"):
        read(None, cache_dir=tmp_path)
