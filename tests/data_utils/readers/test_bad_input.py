"""Bad input is named by file, line, cause and mend, and leaves no store behind."""

import bz2
import gzip
import io
import lzma
import os
import zipfile

import pytest
from xopen import zstd

from data_utils.readers import reading
from data_utils.readers.reading import ReadSettings
from data_utils.support.errors import UserError
from data_utils.support.options import validate

GOOD = '{"id": 1, "text": "Good words."}\n'
DOC = "<doc id=1>\nGood words.\n</doc>\n"

# Each holds the document "Good words." and one bad record.
SKIPPABLE = {
    "latin.txt": (
        b"Good words.\n\ncaf\xe9\n",
        r"line 3: a byte after 'caf' is not valid UTF-8\. Set encoding",
    ),
    "latin.jsonl": (GOOD.encode() + b'{"text": "caf\xe9"}', "line 2: a byte"),
    "latin.json": (b'["Good words.",\n"caf\xe9"]', "line 2: a byte"),
    "latin.csv": (b'id,text\n1,"one\ncaf\xe9"\n2,Good words.\n', "line 3: a byte"),
    "latin.doc": (DOC.encode() + b"<doc>\none\ncaf\xe9\n</doc>", "line 6: a byte"),
    "half-utf16.txt": ("Good words.\nmore".encode("utf-16")[:-1], "line 2: a byte .* UTF-16"),
    "cut.jsonl": (GOOD + '{"text": "Half a li', "line 2: .* is cut off or is not JSON"),
    "cut-first": ('xt": "Half a line"}\n' + GOOD, "line 1: .* is not JSON"),
    "null.jsonl": (GOOD + '{"text": null}', "line 2: 'text' is null"),
    "number.jsonl": (GOOD + '{"text": 7}', "line 2: 'text' is 7, not text"),
    "missing.jsonl": (
        GOOD + '{"id": 2, "body": "x"}',
        "line 2: there is no 'text', only 'id', 'body'",
    ),
    "list.jsonl": (GOOD + "[1, 2]", "line 2: expected a JSON object"),
    "surrogate.jsonl": (GOOD + '{"text": "\\ud83d"}', "line 2: .*surrogate"),
    "deep.jsonl": (GOOD + '{"a":' * 100_000, "line 2: .* nested too deeply"),
    "cut.json": (f'[{GOOD},\n{{"text": "Half', "line 3: the JSON is cut off"),
    "open.json": (f"[{GOOD}", "line 2: the JSON array is cut off"),
    "ragged.csv": ("id,text\n1,Good words.\n2,one, two\n", "line 3: 3 field.* line 1 has 2"),
    "unquoted.csv": ("id,story\n1,Good words.\n2,one, two\n", "line 3: 3 field"),
    "cut.csv": ('id,text\n1,Good words.\n2,"Half a', "line 3: a quoted field is cut off"),
    "cut.doc": (DOC + "<doc id=2>\nHalf", "line 4: the file is cut off"),
    "unclosed.doc": ("<doc id=0>\nHalf\n" + DOC, "line 1: this <doc> has no </doc>"),
    "outside.doc": (DOC + "stray\n", "line 4: text outside"),
}


@pytest.mark.parametrize("name", SKIPPABLE)
def test_a_bad_record_stops_the_build_or_is_skipped_and_counted(
    name, write, build, sentences, tmp_path, caplog
):
    content, message = SKIPPABLE[name]
    path = write(name, content)
    with pytest.raises(UserError, match=f"{name}, {message}.*skip_bad_records"):
        build(path)
    assert not list(tmp_path.glob("cache/stores/[!.]*"))

    store = build(path, skip_bad_records=True)
    assert sentences(store) == ["good words."]
    assert store.summary()["skipped_records"] == 1
    assert "Skipped 1 bad record" in caplog.text


def zipped():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.txt", "words")
    return out.getvalue()


LONG = "".join(f"Line {number * number}.\n" for number in range(5000)).encode()
UNREADABLE = {
    "cut.gz": (gzip.compress(LONG)[:-100], "cut off or damaged"),
    "scrambled.gz": (gzip.compress(LONG)[:50] + bytes(range(256)) * 9, "cut off or damaged"),
    "cut.bz2": (bz2.compress(LONG)[:-100], "cut off or damaged"),
    "cut.xz": (lzma.compress(LONG)[:-100], "cut off or damaged"),
    "cut.zst": (zstd.compress(LONG)[:-100], "cut off or damaged"),
    "cut.parquet": (b"PAR1\x15" + bytes(100), "cannot be read as Parquet"),
    "a.zip": (zipped(), "archive"),
    "a.xml": ('<?xml version="1.0"?>\n<mediawiki>', "WikiExtractor"),
    "no-bom.txt": ("Some words".encode("utf-16-le"), "encoding: utf-16-le"),
    "broken.json": (
        '[{"text": "a"},\n{"text" "b"},\n{"text": "some more words"}]',
        "line 2: the JSON is",
    ),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "pair.jsonl": (
        '{"question": "Why is it so?", "answer": "It just is."}',
        "text_key to one of: 'question', 'ans",
    ),
    "blank.txt": ("\n \n", "was read as plain text"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_named_even_when_records_may_be_skipped(name, write, build):
    content, message = UNREADABLE[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        build(write(name, content), skip_bad_records=True)


@pytest.mark.parametrize("header", ["id,text", "id,story"])
def test_a_table_whose_commas_are_all_unquoted_is_not_read_as_something_else(read, header):
    with pytest.raises(UserError, match=r"line 2: 3 field.*Quote fields"):
        read(
            "a.csv", f"{header}\n1,One, two.\n2,Three, four.\n3,Five, six.\n4,Seven, eight, nine.\n"
        )


def test_a_script_that_the_tokenizer_lacks_is_pointed_out_or_refused(write, build, caplog):
    build(write("a.txt", "river river river river река"))
    assert "20% of the tokens" in caplog.text
    with pytest.raises(UserError, match=r"75%.*transfer_vocabulary"):
        build(write("b.txt", "river река река река"))


def test_skipping_nearly_every_record_is_refused(write, build):
    with pytest.raises(UserError, match=r"9 of .* 10 records.*line 2"):
        build(write("a.jsonl", GOOD + '{"text": null}\n' * 9), skip_bad_records=True)


def test_a_wrong_text_key_lists_the_keys(write, build):
    with pytest.raises(
        UserError, match=r"a\.jsonl, line 1: there is no field 'body'.*'id', 'text'"
    ):
        build(write("a.jsonl", GOOD), text_key="body")


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-16-le", "utf-16-be", "gb18030"])
def test_the_encoding_setting_mends_a_file_and_spares_its_utf8_neighbour(read, encoding):
    text = "Grüße für alle"
    assert read("old.txt", text.encode(encoding), encoding=encoding) == [[text]]
    assert read("new.txt", text, encoding=encoding) == [[text]]


def test_a_stray_byte_in_utf8_is_not_mended_by_garbling_the_rest(read):
    with pytest.raises(UserError, match=r"line 3.*begins as UTF-8"):
        read("a.txt", "Grüße\nfür Müller\n".encode() + b"caf\xe9\n", encoding="latin-1")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", GOOD + '{"text": "%s"}'),
        ("a.csv", "id,text\n1,%s"),
        ("a.doc", "\n<doc>%s</doc>"),
    ],
)
def test_a_record_past_the_limit_is_refused(read, monkeypatch, name, content):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(UserError, match="line 2: the record is longer than the limit"):
        read(name, content % ("word " * 100_000))


def test_paths_that_hold_nothing(build, tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name, message in {
        "empty": "holds no files",
        "*.txt": "no file matches",
        "pipe": "save it as a file",
    }.items():
        with pytest.raises(UserError, match=message):
            build(tmp_path / name)
    with pytest.raises(UserError, match="builtin:python-docs"):
        build("builtin:python")


@pytest.mark.parametrize(
    "values", [{"encoding": "klingon"}, {"encoding": "base64"}, {"delim": "::"}]
)
def test_impossible_settings_are_refused(values):
    with pytest.raises(UserError, match=f"{next(iter(values))} is .* should"):
        validate(ReadSettings, values)
