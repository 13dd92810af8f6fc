"""The same text in every format gives the same store, and plain text's layout is told rightly."""

import bz2
import csv
import gzip
import io
import json
import lzma
import textwrap
from datetime import date

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import zstd

from data_utils.readers import reading
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.paths import find_files
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.readers.records import read_records
from data_utils.support.errors import UserError

DOCUMENTS = [
    [
        "The café opened in spring. Dr. Weiß ran it, with “care”, for years.",
        "It closed; nobody knew why.",
    ],
    ['"No," she said, and left & never wrote.', "Some rivers dry up first, in summer."],
    ["A third text is here. It costs 3.14 pounds.", "NA"],
]
TEXTS = ["\n".join(document) for document in DOCUMENTS]
RECORDS = [
    {"id": number, "title": f"Page {number}", "text": text} for number, text in enumerate(TEXTS)
]
CLEAN = "\n\n".join(TEXTS) + "\n"
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
DOC = "".join(
    f'<doc id="1" title="a > "b"">\n{text}\n\n</doc>\n'.replace(".\n", ".\n\n") for text in TEXTS
)


def delimited(header=("id", "title", "text"), columns=("id", "title", "text"), **dialect):
    out = io.StringIO()
    rows = [[record[column] for column in columns] for record in RECORDS]
    csv.writer(out, **dialect).writerows([header, *rows] if header else rows)
    return out.getvalue()


def columnar(open_writer):
    table, out = pa.Table.from_pylist(RECORDS), io.BytesIO()
    with open_writer(out, table.schema) as writer:
        writer.write_table(table, 2)
    return out.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


TABLE = [("id", "title", "text"), *(tuple(record.values()) for record in RECORDS)]


def long_window(content):
    """As `zstd --long=31` writes from a pipe."""
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 10})
    frame = packer.compress(content) + packer.flush()
    return frame[:5] + bytes([(31 - 10) << 3]) + frame[6:]


FORMS = {
    "untidy.txt": "\ufeff\r\n \r\n"
    + CLEAN.replace("\n\n", " \n\n\t\n\n").replace(". ", ".  ").replace("\n", "\r\n")[:-2],
    "old-mac.txt": CLEAN.replace("\n", "\r"),
    "joined.txt": "\n\n".join("\ufeff" + text for text in TEXTS) + "\n\x1a",
    "utf16.txt": CLEAN.encode("utf-16"),
    "utf16be.txt": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf32.txt": CLEAN.encode("utf-32"),
    "a.txt.gz": gzip.compress(CLEAN.encode()),
    "gzip-unnamed": gzip.compress(JSON_LINES.encode("utf-16")),
    "a.bz2": bz2.compress(DOC.encode()),
    "a.csv.xz": lzma.compress(delimited().encode()),
    "two-frames.zst": zstd.compress(CLEAN.encode()[:50]) + zstd.compress(CLEAN.encode()[50:]),
    "pzstd.zst": b"P*M\x18\4\0\0\0skip" + zstd.compress(CLEAN.encode()),
    "long-window.zst": long_window(CLEAN.encode()),
    "not-packed.gz": CLEAN,
    "misnamed.gz": bz2.compress(CLEAN.encode()),
    "wiki_00": DOC,
    "one-line-docs": "".join(f"<doc>{text}</doc>\n" for text in TEXTS),
    "wiki_01": JSON_LINES,
    "lines.json": JSON_LINES + "\n\n",
    "strings.jsonl": "".join(json.dumps(text) + "\n" for text in TEXTS),
    "lists.jsonl": "".join(json.dumps({"text": document}) + "\n" for document in DOCUMENTS),
    "other-key.jsonl": JSON_LINES.replace('"text"', '"story"'),
    "array.json": json.dumps(RECORDS, indent=2),
    "array-unnamed": json.dumps(RECORDS),
    "strings-unnamed": json.dumps(TEXTS),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "keyed.json": json.dumps(dict(enumerate(RECORDS)), indent=1),
    "a.csv": delimited(),
    "semicolon.csv": delimited(("ID", "Title", " TEXT "), delimiter=";"),
    "pipe-unnamed": delimited(delimiter="|"),
    "a.tsv": delimited(delimiter="\t"),
    "excel.txt": delimited(delimiter="\t").encode("utf-16"),
    "hint.csv": "sep=;\n" + delimited(delimiter=";"),
    "titled.csv": "Text\nExported on Monday,,\n\n" + delimited() + ",,\n",
    "titled-other-key.csv": "Our stories,,\n" + delimited(("id", "title", "story")),
    "index.csv": delimited(("", "text"), ("id", "text")),
    "one-column.csv": delimited(["text"], ["text"], delimiter=";"),
    "fenced.csv": "```csv\n" + delimited(["text"], ["text"]) + "```\n",
    "index-other-key.csv": delimited(("", "story"), ("id", "text")),
    "no-header.csv": delimited(None),
    "a.xlsx": workbook(Data=TABLE),
    "untidy.xlsx": workbook(
        Notes=[("Made by", "the desk"), ("On", "Monday")],
        Data=[(), (None, "Our pages"), (), *((None, *row) for row in TABLE), (None, " ")],
    ),
    "parquet-unnamed": columnar(pq.ParquetWriter),
    "a.parquet.gz": gzip.compress(columnar(pq.ParquetWriter)),
    "stream.arrow": columnar(pa.ipc.new_stream),
    "file.arrow": columnar(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_store(name, read, write, build):
    empty_rows = [[""]] if name in ("titled.csv", "untidy.xlsx") else []
    assert read(name, FORMS[name]) == DOCUMENTS + empty_rows
    assert build(write(name, FORMS[name])).key == build(write("clean.txt", CLEAN)).key


def test_empty_documents_are_counted_and_dropped(write, build):
    files = [
        write("0.txt", ""),
        write("a.jsonl", JSON_LINES + '{"text": " "}\n{"text": "\\u200b"}\n'),
    ]
    store = build(*files)
    assert store.key == build(write("clean.txt", CLEAN)).key
    assert (store.summary()["documents"], store.summary()["empty_documents"]) == (3, 3)
    assert "3 empty documents" in store.describe()


def test_describe_shows_the_guess_and_a_sample(write, build):
    described = build(write("a.csv", delimited(delimiter=";"))).describe()
    for part in (
        "a.csv: a table, separated by ';', text from 'text'",
        "3 documents, 8 sentences",
        "    the cafe opened",
    ):
        assert part in described


def test_lines_of_several_sentences_are_documents_unless_a_blank_line_says_otherwise(read, prose):
    lines = [
        prose(100, seed) for seed in range(60)
    ]  # the blank line lies beyond the head of the file
    assert read("a.txt", "\n".join(lines) + "\n\n") == [[line] for line in lines]
    assert read("b.txt", "\n".join(lines) + "\n\nThe end.") == [lines, ["The end."]]


def test_a_sentence_a_line_is_one_document(read, prose):
    lines = [prose(1, seed) for seed in range(30)]
    assert read("a.txt", "\n".join(lines)) == [lines]


def test_hard_wrapped_lines_are_joined(read, prose):
    paragraphs = [prose(8, seed) for seed in range(5)]
    book = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in paragraphs)
    assert read("a.txt", book) == [[paragraph] for paragraph in paragraphs]
    assert read("a.jsonl", json.dumps({"text": book})) == [paragraphs]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("blocks", [["a", "b"], ["c"]]),
        ("wrapped", [["a b"], ["c"]]),
        ("lines", [["a"], ["b"], ["c"]]),
        ("file", [["a", "b", "c"]]),
        ("book", [["a b", "c"]]),
    ],
)
def test_the_layout_can_be_set(read, layout, expected):
    assert read("a.txt", "a\nb\n\nc", text_layout=layout) == expected


def test_wikitext_articles_start_at_titles_only(read):
    text = " \n = One = \n \n Body . \n = x + y = \n \n = = Part = = \n \n = Two = \n \n More . \n"
    assert read("a.txt", text) == [
        ["= One =", "Body .", "= x + y =", "= = Part = ="],
        ["= Two =", "More ."],
    ]


@pytest.mark.parametrize(
    "first",
    ["[1] A note, text, and more.", "{braces} open it.", "text", "<document> it is"],
)
def test_prose_that_looks_a_little_like_data_is_prose(read, first):
    lines = [first, "Then, plain words follow.", "And more of them."]
    assert read("a.txt", "\n".join(lines)) == [lines]
    assert read("b.txt", "\n".join(lines), delim=";") == [lines]


def test_the_format_can_be_set(read):
    assert read("a.jsonl", '{"text": "a"}', data_format="text") == [['{"text": "a"}']]
    assert read("a.txt", "k:v\n1:some words\n", delim=":", text_key="v") == [["some words"]]


def test_quotes_in_an_unquoted_tsv_merge_no_rows(read):
    texts = ['"It opens a quote', "and goes on", 'and closes it"', '"Whole"']
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert read("a.tsv", content) == [[text] for text in texts]


def test_a_value_that_is_a_usual_column_name_is_no_header(write):
    path = write("a.csv", "kind,words\nnews,hello there\narticle,good day\n")
    assert [record["kind"] for _, record in read_records(path, ReadSettings())] == [
        "news",
        "article",
    ]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_very_long_field_is_read_whole(read, prose, separator):
    text = prose(60_000)
    [document] = read("a.csv", f'id{separator}text\n1{separator}"{text}"\n')
    assert " ".join(document) == text


def test_a_lone_column_with_no_header_keeps_its_commas_and_its_first_row(read):
    lines = ["It rained all day.", "Then, at last, it stopped.", "We went out.", "So did they."]
    assert read("a.csv", "\n".join(lines)) == [[line] for line in lines]


def test_a_workbooks_cells_are_text_and_its_rows_keep_their_numbers(write):
    rows = [("text", "label", "day"), (), ("one_x000D_\ntwo", 1.0, date(2020, 3, 4)), (7, None)]
    path = write("a.xlsx", workbook(Data=[*rows, ("three", 0.5)]))
    assert list(read_records(path, ReadSettings())) == [
        (2, {"text": "", "label": "", "day": ""}),
        (3, {"text": "one\r\ntwo", "label": "1", "day": "2020-03-04"}),
        (4, {"text": "7", "label": "", "day": ""}),
        (5, {"text": "three", "label": "0.5", "day": ""}),
    ]


def test_a_workbook_that_is_ambiguous_broken_or_too_large_is_refused(read, monkeypatch):
    with pytest.raises(UserError, match=r"several sheets\. Set sheet to one of: 'May', 'June'"):
        read("a.xlsx", workbook(May=TABLE, June=TABLE))
    assert read("a.xlsx", workbook(May=TABLE[:2], June=TABLE), sheet="June") == DOCUMENTS
    with pytest.raises(UserError, match=r"a\.xlsx cannot be read as a workbook"):
        read("a.xlsx", FORMS["a.xlsx"][:-100])
    monkeypatch.setattr("data_utils.readers.excel.MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UserError, match="limit is 1,000"):
        read("a.xlsx", FORMS["a.xlsx"])


def test_records_carry_their_first_line(write):
    assert [
        line for line, _ in read_records(write("a.csv", "Title\n" + delimited()), ReadSettings())
    ] == [3, 5, 7]
    assert [
        line for line, _ in read_records(write("a.json", FORMS["array.json"]), ReadSettings())
    ] == [2, 7, 12]


@given(
    st.lists(
        st.fixed_dictionaries(
            {"text": st.text(), "n": st.lists(st.none() | st.just(2**63) | st.floats(-1e30, 1e30))}
        ),
        min_size=2,
    ),
    st.sampled_from([1, 1000]),
    st.sampled_from([None, 1]),
)
def test_a_json_array_is_read_exactly_whether_held_or_streamed(
    tmp_path_factory, records, slack, indent
):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(records, indent=indent), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        longest = max(len(json.dumps([record], indent=indent)) for record in records)
        patch.setattr(reading, "MAX_RECORD_CHARS", slack * (longest + 2))
        assert [record for _, record in read_records(path, ReadSettings())] == records


def test_folders_and_globs_are_sorted_and_leave_out_what_is_no_corpus(write):
    files = [write(name, "x") for name in ("a/1.txt", "a/2[x].txt", "b.txt")]
    for name in (".DS_Store", "README.md", ".git/config"):
        write(name, "x")
    folder = files[2].parent
    (folder / "a" / "up").symlink_to(folder)
    assert find_files([str(folder)]) == files
    (folder / "a" / "up").unlink()
    assert find_files([f"{folder}/**/*.txt"]) == files
    assert find_files([str(files[1])]) == [files[1]]


def test_a_saved_dataset_folder_is_read_without_its_bookkeeping(write, build):
    for split in ("train", "test"):
        for name in ("data-00000-of-00001.arrow", "cache-1234.arrow"):
            write(f"set/{split}/{name}", FORMS["stream.arrow"])
        write(
            f"set/{split}/state.json",
            '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}',
        )
        write(f"set/{split}/dataset_info.json", "{}")
    folder = write("set/dataset_dict.json", '{"splits": ["train", "test"]}').parent
    assert build(folder / "train").key == build(write("clean.txt", CLEAN)).key
    assert build(folder).key == build(folder / "train").key
    (folder / "train").rename(folder / "news")
    with pytest.raises(UserError, match=r"several splits.*news"):
        build(folder)


@pytest.mark.parametrize(
    ("name", "documents"),
    [
        ("enwiki/AA/wiki_00", 37),
        ("enwiki-json", 35),
        ("wikitext-2", 60),
        ("german/dewiki_00", 325),
        ("chinese", 1138),
        ("bert", 3),
        pytest.param("enwiki", 2463, marks=pytest.mark.slow),
    ],
)
def test_real_corpora_have_their_known_number_of_documents(real_data, name, documents):
    files = [InputFile(path, ReadSettings()) for path in find_files([real_data / "corpus" / name])]
    assert sum(opens for file in files for opens, _ in read_paragraphs(file)) == documents


def test_real_books(real_data, build):
    assert "text_layout: wrapped" in build(real_data / "corpus/books").describe()
    with pytest.raises(UserError, match=r"22367-8\.txt, line 39.*Set encoding"):
        build(real_data / "corpus/german")
    assert (
        "in iso8859-1"
        in build(real_data / "corpus/german/22367-8.txt", encoding="latin-1").describe()
    )


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("MRPC/dev.tsv", 408),
        ("STS-B/test.tsv", 1379),
        ("QNLI/dev.tsv", 5463),
        ("CoLA/dev.tsv", 1043),
    ],
)
def test_real_unquoted_tables_keep_every_row(real_data, name, rows):
    assert sum(1 for _ in read_records(real_data / "glue" / name, ReadSettings())) == rows
