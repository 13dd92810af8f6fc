"""The reader of sentences with a tag for each word."""

import csv
import gzip
import io

import pytest

from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.readers.tagged import layout_of, sentences
from data_utils.support.errors import UserError

SENTENCES = [
    [
        ("Ada", "B-PER"),
        ("Byron", "I-PER"),
        (",", "O"),
        ("O", "O"),
        ('"', "O"),
        ("1,000", "O"),
        (";", "O"),
    ],
    [("#", "O"), ("Zürich", "B-LOC"), ("NA", "O")],
    [("It", "O"), ("rains", "O")],
]


def conll(row="{word}\t{tag}", between="\n"):
    blocks = (
        "".join(
            row.format(word=word, tag=tag, n=n) + "\n" for n, (word, tag) in enumerate(sentence, 1)
        )
        for sentence in SENTENCES
    )
    return between.join(blocks)


def spreadsheet(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


CELLS = [row for sentence in SENTENCES for row in [*sentence, ("", "")]]
NUMBERED = [
    (f"s{n}" * (at == 0), *row) for n, one in enumerate(SENTENCES) for at, row in enumerate(one)
]


@pytest.fixture
def read(tmp_path):
    def read(content, name="train.txt", keys=(), **reading):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        file = InputFile(tmp_path / name, ReadSettings(**reading))
        layout = layout_of(file, *keys)
        return layout and list(sentences(file, layout))

    return read


def pairs(found):
    return [list(zip(sentence.words, sentence.tags, strict=True)) for sentence in found]


FORMS = {
    "tabs": conll(),
    "spaces": conll("{word}   {tag} "),
    "tabs and spaces": conll().replace("\t", " ", 4),
    "commas": conll("{word},{tag}"),
    "semicolons": conll("{word};{tag}", between=";\n"),
    "tag first": conll("{tag} {word}"),
    "four columns": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN I-NP {tag}"),
    "counted": conll("{n}\t{word}\t{tag}\t_", between="\n# sent_id = 7\n"),
    "windows": ("\ufeff" + conll(between=" \n\n").replace("\n", "\r\n")).rstrip(),
    "utf-16": conll().encode("utf-16"),
    "gzip": gzip.compress(conll().encode()),
    "header": "My sentences\t\nToken\tLabel\n" + conll(),
    "spreadsheet": spreadsheet([("word", "tag"), *CELLS]),
    "all quoted": spreadsheet(CELLS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "sentence numbers": spreadsheet(
        [("Sentence #", "Word", "Tag"), *NUMBERED[:2], (), *NUMBERED[2:]]
    ),
    "sentence numbers and no header": "".join(
        f"{n}\t{word}\t{tag}\n" for n, one in enumerate(SENTENCES, 1) for word, tag in one
    ),
    "sentence names and no header": spreadsheet([*NUMBERED[:2], (), *NUMBERED[2:]]),
    "counted with no blank line": conll("{n} {word} {tag}", between=""),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sentences(read, form):
    assert pairs(read(FORMS[form])) == SENTENCES


def test_a_title_with_no_header_below_it_is_a_bad_record(read):
    with pytest.raises(UserError, match=r"line 1: 'My sentences'.*skip_bad_records"):
        read("My sentences\n\n" + conll())
    assert pairs(read("My sentences\n\n" + conll(), skip_bad_records=True)) == SENTENCES


def test_documents_and_lines_are_known(read):
    found = read("-DOCSTART-\n\na O\nb O\n\nc B-X\n-DOCSTART- O\nd O\n")
    assert [(one.starts_document, one.lines) for one in found] == [
        (True, [3, 4]),
        (False, [6]),
        (True, [8]),
    ]


def test_a_sentence_has_a_limit(read, monkeypatch):
    monkeypatch.setattr("data_utils.readers.tagged.MAX_SENTENCE_WORDS", 7)
    assert read(conll())
    with pytest.raises(UserError, match="line 1: the sentence is longer than the limit"):
        read(conll(between=""))


def test_columns_and_numbers_can_be_named(read):
    assert pairs(read(conll("x {word} {tag} O"), keys=("2", "3"))) == SENTENCES
    with pytest.raises(UserError, match=r"no column 'ner'.* from 1 to 2"):
        read(conll(), keys=(None, "ner"))


def test_a_type_may_hold_a_space(read):
    found = read(conll("{word} -X- _ {tag}").replace("LOC", "Place name"))
    assert pairs(found)[1] == [("#", "O"), ("Zürich", "B-Place name"), ("NA", "O")]


@pytest.mark.parametrize(
    "content",
    [
        "",
        "Plain prose, about vitamin B\nand the letter O\n\nand so on.\n",
        "text\tlabel\nthe first donor\tO\nthe second donor\tB\nthe third donor\tO\n",
        "id,text,label\n1,sent by post,E-mail\n2,sent by hand,O\n3,never sent at all,O\n",
        '{"text": "a b", "label": 1, "tokens": ["a", "b"], "tags": ["O", "O"]}\n',
    ],
)
def test_other_files_are_not_taken_for_tagged_ones(read, content):
    assert read(content) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            conll().replace("Zürich\tB-LOC", "Zürich"),
            "line 10: 'Zürich' is not a word with its tag",
        ),
        (conll().replace("Zürich\t", "\t"), "line 10"),
        (conll().replace("Zürich\t", "in\tO\tZürich\t"), "line 10"),
        (conll().encode("latin-1"), "line 10.*encoding"),
    ],
)
def test_a_bad_line_is_named_or_its_whole_sentence_is_skipped(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)
    assert pairs(read(content, skip_bad_records=True)) == [SENTENCES[0], SENTENCES[2]]
