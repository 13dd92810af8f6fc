"""Files that could pass for something else give the right text, or a refusal that names them."""

import gzip
import hashlib
import io
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_utils.readers import reading
from data_utils.readers.reading import ReadSettings
from data_utils.readers.records import read_records
from data_utils.support.errors import UserError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 4096\n"


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def columnar(kind, columns, **options):
    table, out = pa.table(columns), io.BytesIO()
    with (pq.ParquetWriter if kind == "parquet" else pa.ipc.new_stream)(
        out, table.schema, **options
    ) as writer:
        writer.write_table(table)
    return out.getvalue()


@pytest.fixture
def warnings(write, build, caplog):
    """What is said of a file, which must be the same when its store is found in the cache."""

    def warnings(name, content, **settings):
        said = []
        for _ in range(2):
            caplog.clear()
            build(write(name, content), **settings)
            said.append(
                "\n".join(one.getMessage() for one in caplog.records if one.levelname == "WARNING")
            )
        assert said[0] == said[1] and (not said[0] or name in said[0])
        return said[0]

    return warnings


@pytest.mark.parametrize("after_title", ["\n", "\n\n"])
def test_wikitext_with_no_blank_lines_above_its_titles(read, after_title):
    text = "".join(
        f"= Town {n} ={after_title}It is old.\n= = Trade = =\nIt sold wool.\n" for n in range(4)
    )
    assert [document[0] for document in read("a.txt", f"\n{text}\n")] == [
        f"= Town {n} =" for n in range(4)
    ]


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "arrow"])
def test_prose_in_a_nested_field_is_asked_about_and_read_by_its_path(kind, read, warnings, prose):
    parts = [[prose(5, 2 * n), prose(5, 2 * n + 1)] for n in range(8)]
    records = [
        {"name": "A title", "paper": {"parts": [{"p": a}, {"p": None}, {"p": b}]}} for a, b in parts
    ]
    if kind in ("parquet", "arrow"):
        content = columnar(kind, pa.Table.from_pylist(records))
    else:
        content = json_lines(records) if kind == "jsonl" else json.dumps(records)
    with pytest.raises(UserError, match=r"Set text_key to 'paper\.parts\.p'"):
        read(f"a.{kind}", content)
    assert not warnings(f"a.{kind}", content, text_key="paper.parts.p")
    assert read("b", content, text_key="paper.parts.p") == parts
    assert read("b", content, text_key="name, paper.parts.p") == [
        ["A title", *both] for both in parts
    ]


def test_text_that_is_left_out_only_after_the_first_records_is_noticed(read, prose):
    records = [{"text": prose(1, n), "full": prose(20, n) if n > 40 else None} for n in range(200)]
    with pytest.raises(UserError, match="'full'"):
        read("a.jsonl", json_lines(records))
    assert len(read("a.jsonl", json_lines(records), text_key="text")) == 200


def test_a_lone_record_is_not_taken_for_the_list_inside_it(read, prose):
    record = {"page": prose(6), "links": [{"label": "see also here"}] * 2}
    assert read("a.json", json_lines([record])) == [[prose(6)]]


def test_lists_of_lists_are_lines(read):
    content = json_lines([{"name": "A b", "parts": [["One two.", "Three."], [], ["Four."]]}] * 2)
    assert read("a.jsonl", content, text_key="parts") == [["One two.", "Three.", "Four."]] * 2


def test_a_data_set_with_a_description_is_still_its_records(read, prose):
    texts = [prose(1, n) for n in range(30)]
    content = json.dumps({"about": prose(6), "rows": [{"text": text} for text in texts]})
    assert read("a.json", content) == read("a.jsonl", content) == [[text] for text in texts]


@pytest.mark.parametrize(
    ("name", "settings"), [("a.jsonl.gz", {}), ("a.txt", {"data_format": "text"})]
)
def test_a_git_lfs_pointer_is_refused(write, build, name, settings):
    with pytest.raises(UserError, match=f"{name}.*git lfs pull"):
        build(write(name, POINTER), skip_bad_records=True, **settings)
    with pytest.raises(UserError, match="git lfs pull"):
        list(read_records(write(name, POINTER.replace("\n", "\r\n")), ReadSettings()))


@pytest.mark.parametrize("form", ["{}  data set.txt\n", "MD5 (a.txt) = {}\n", "{}\n"])
def test_checksums_are_left_out(write, build, prose, form):
    text = write("a.txt", prose(5))
    write("MD5SUMS", form.format("0f" * 16) * 3)
    assert build(text.parent).key == build(text).key


def test_a_corpus_that_is_not_prose_is_refused_unless_it_is_meant(write, build, warnings, prose):
    words = prose(30).split()
    files = {
        "hashes.jsonl": json_lines(
            {"text": hashlib.sha256(bytes([n])).hexdigest()} for n in range(30)
        ),
        "slashes.txt": " ".join(f"{word}/NN" for word in words),
        "columns.txt": "".join(f"good\t{prose(2, n)}\n" for n in range(30)),
        "readings.log": "".join(
            f"2020-01-{n:02} 12:00:{n:02} level={n * 3.7:.2f} ok\n" for n in range(1, 30)
        ),
    }
    for name, content in files.items():
        with pytest.raises(UserError, match=f"{name} does not look like prose.*data_format"):
            build(write(name, content))
    assert not warnings("readings.log", files["readings.log"], data_format="text")
    log = write("b.log", files["readings.log"])
    assert build(write("a.txt", prose(400)), log).manifest.warnings
    with pytest.raises(UserError, match=r"b\.log does not look like prose"):
        build(write("a.txt", prose(99)), log)
    with pytest.raises(UserError, match="cannot be read as Parquet"):
        build(write("failed.parquet", '{"error": "Entry not found"}'))


def test_prose_gets_no_warning(warnings, prose):
    texts = [prose(3, n) for n in range(40)]
    assert not warnings("a.txt", "\n\n".join(texts))
    assert not warnings("a.csv", "review,mood\n" + "".join(f"{text},good\n" for text in texts))
    assert not warnings(
        "a.jsonl", json_lines({"title": "A title", "text": t, "vector": [0.5] * 300} for t in texts)
    )
    assert not warnings("chinese.txt", "中文中文中文。\n" * 40)


SENTENCES = [["Anna", "left", "Rome", "."], ["It", "rained", ",", "she", "said", "."]] * 3
TAGGED = {
    "tabs.tsv": "\n".join(
        "".join(f"{w}\t{'B-X' if w.istitle() else 'O'}\n" for w in one) for one in SENTENCES
    ),
    "spaces.txt": "\n".join("".join(f"{w} NN I-NP O\n" for w in one) for one in SENTENCES),
    "a.jsonl": json_lines(
        {"id": "7", "tokens": one, "ner_tags": ["O"] * len(one)} for one in SENTENCES
    ),
    "text.jsonl": json_lines({"text": one, "labels": [0] * len(one)} for one in SENTENCES),
    "a.parquet": columnar(
        "parquet", {"words": SENTENCES, "tags": [[0] * len(one) for one in SENTENCES]}
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_sentences_are_read_without_their_tags(read, name):
    assert read(name, TAGGED[name]) == [[" ".join(one)] for one in SENTENCES]


def test_a_marker_opens_the_documents_of_conll(read):
    content = TAGGED["tabs.tsv"]
    assert list(map(len, read("b", f"-DOCSTART-\tO\n\n{content}\n" * 2))) == [6, 6]


@pytest.mark.parametrize(
    "keys", [("premise", "hypothesis"), ("question", "sentence"), ("text", "text_pair")]
)
def test_both_texts_of_a_pair_are_read(read, prose, keys):
    pairs = [[prose(1, n), prose(4, n)] for n in range(5)]
    assert (
        read(
            "a.jsonl",
            json_lines({**dict(zip(keys, pair, strict=True)), "label": 1} for pair in pairs),
        )
        == pairs
    )


@pytest.mark.parametrize("open_rows", [{0}, {3, 40}, {59}])
def test_an_open_quote_costs_only_its_own_row(read, write, prose, open_rows):
    texts = [prose(1, n) for n in range(60)]
    content = "id,text\n" + "".join(
        f"{n}," + '"' * (n in open_rows) + f"{text}\n" for n, text in enumerate(texts)
    )
    kept = [[text] for n, text in enumerate(texts) if n not in open_rows]
    assert read("a.csv", content, skip_bad_records=True) == kept
    assert len(
        list(read_records(write("a.csv", content), ReadSettings(skip_bad_records=True)))
    ) == len(kept)


def test_rows_between_two_stray_quotes_are_not_read_as_one_text(read, prose):
    rows = "".join(f"{n},{prose(1, n)}\n" for n in range(30))
    with pytest.raises(UserError, match=r"line 2: .*look like rows"):
        read("a.csv", f'id,text\n0,"It opens.\n{rows}9,It is 5"\n')


def test_a_first_row_is_not_lost_in_silence(read):
    texts = [f"{a} {b}" for a in ("red", "old", "wet") for b in ("door", "road", "coat")]
    labelled = "".join(f"{text};{'yes' if n % 2 else 'no'}\n" for n, text in enumerate(texts))
    assert read("a.csv", labelled) == [[text] for text in texts]
    assert read("b.csv", "\n".join(texts)) == [[text] for text in texts]
    assert read("b.csv", "\n".join(texts), text_key="1") == [[text] for text in texts]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_columns_that_python_cannot_hold_do_no_harm(read, write, kind):
    times = pa.array([1, 2], pa.timestamp("ns"))
    inner = pa.StructArray.from_arrays(
        [times, pa.array(["One two.", "Three four."])], ["at", "words"]
    )
    columns = {"at": times, "text": pa.array(["A b.", "C d."]).dictionary_encode(), "label": [0, 1]}
    content = columnar(kind, columns | {"turns": pa.ListArray.from_arrays([0, 1, 2], inner)})
    assert read("a", content) == [["A b."], ["C d."]]
    assert read("a", content, text_key="turns.words") == [["One two."], ["Three four."]]
    assert [record["label"] for _, record in read_records(write("a", content), ReadSettings())] == [
        0,
        1,
    ]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_the_limit_on_a_record_holds_in_columnar_files_too(read, write, monkeypatch, kind):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 1000)
    assert len(read("a", columnar(kind, {"text": ["a b", "中" * 300]}))) == 2
    assert read(
        "a", columnar(kind, {"Text": ["a b"], "unused": ["c" * 5000]}), text_key="text"
    ) == [["a b"]]
    for size in (2000, 5000):
        path = write("b", gzip.compress(columnar(kind, {"text": ["a b", "c" * size]})))
        with pytest.raises(UserError, match=r"row [12]: the record is longer than the limit"):
            list(read_records(path, ReadSettings()))


def test_the_limits_on_a_row_hold_across_its_fields_and_lines(read, monkeypatch):
    with pytest.raises(UserError, match=r"line 2: .*100,000 fields"):
        read("a.csv", "id,text\n" + '"a\n",' * 200_000)
    assert len(read("a.csv", 'id,text\n1,"' + 'a, ""b"",\n' * 200_000 + '"')) == 1
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(UserError, match="line 2: the record is longer"):
        read("a.csv", "id,text\n" + ",".join(['"' + "word\n" * 150 + '"'] * 2))


CAPPED = """
import resource, sys
from itertools import islice
from pathlib import Path
import pyarrow.parquet
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.readers.records import read_records
from data_utils.support.errors import UserError
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
path, reading = Path(sys.argv[1]), ReadSettings()
file = InputFile(path, reading)
for read in (lambda: read_paragraphs(file), lambda: read_records(path, reading)):
    try:
        print(sum(1 for _ in islice(read(), 3)), "read")
    except UserError as error:
        print(error)
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def packed(text):
    return gzip.compress(text.encode(), 1)


HUGE = {
    "cell.parquet": (
        lambda: columnar("parquet", {"text": ["word " * 14_000_000]}),
        "longer than the limit",
    ),
    "commas.csv": (lambda: "text,label\n" + "," * 60_000_000 + "\n", "limit of 100,000 fields"),
    "only-commas.csv": (lambda: "a,b\n1,2\n" + "," * 60_000_000, "limit of 100,000 fields"),
    "records.jsonl": (lambda: packed(json_lines([{"body": "word " * 10_000_000}])) * 33, "3 read"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", HUGE)
def test_huge_records_take_bounded_memory_and_time(write, name):
    make, answer = HUGE[name]
    command = [sys.executable, "-c", CAPPED, write(name, make())]
    *answers, peak_kb = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert [answer in line for line in answers] == [True, True], answers
    assert int(peak_kb) < 600_000
