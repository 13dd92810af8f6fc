"""Which of a folder's files are its text."""

import pytest

from data_utils.readers.paths import find_files
from data_utils.support.errors import UserError

SHARDS = ["data/train-00000-of-00002-a1b2.parquet", "data/train-00001-of-00002-c3d4.parquet"]


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (["train.jsonl"], ["dev.jsonl", "test.jsonl", "labels.txt", "all.jsonl"]),
        (["Train.csv.gz"], ["Validation.tsv"]),
        (["eng.train"], ["eng.testa", "eng.testb"]),
        (["wiki.train.tokens"], ["wiki.valid.tokens"]),
        (["train.tsv"], ["dev_matched.tsv", "dev_mismatched.tsv"]),
        (SHARDS, ["data/test-00000-of-00001-e5f6.parquet"]),
        (["train/a.txt", "train/b.txt"], ["valid.jsonl"]),
        (["corpus.jsonl"], ["queries.jsonl", "qrels/test.tsv", "qrels/train.tsv"]),
        (["a.txt", "b.ann"], ["a.ann", "annotation.conf"]),
        (["page.html"], ["page_files/app.js", "logo.PNG", "~$notes.docx"]),
        (["test plan.txt", "training manual.txt"], []),
        (["test.pdf", "training.pdf"], []),
        (["dev/setup.txt", "training/welcome.txt"], []),
        (["test.txt"], []),
    ],
)
def test_a_folder_gives_its_text_and_a_task_its_training_file(write, tmp_path, read, left_out):
    paths = [write(name, "River.") for name in read + left_out]
    assert find_files([str(tmp_path / "corpus")]) == paths[: len(read)]
    assert find_files(paths) == paths


def test_a_task_among_other_text_is_refused(write):
    for name in ("train.csv", "test.csv", "handbook.pdf"):
        folder = write(name, "River.").parent
    with pytest.raises(UserError, match=r"test\.csv.*handbook\.pdf"):
        find_files([str(folder)])
