"""PDF, Word, HTML and Markdown files as a corpus."""

import gzip
import io
import json
import zipfile

import docx
import pytest
from docx.oxml import parse_xml

from data_utils.building import extracting
from data_utils.prepare import train_tokenizer
from data_utils.readers import extraction, markup, pdf, word
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.support.errors import UserError

PICTURE = "q 500 0 0 700 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q"
LOCK = f"/Encrypt <</Filter/Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}>>>"
FIRST = "The harbour master lights the lantern every evening before the boats come home."
SECOND = "In winter the village gathers at the window to watch the thunder over the meadow."


def as_pdf(pages, trailer=""):
    """Each page is its lines, or PICTURE. PDFium finds the objects without a table of offsets."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<</Type/Catalog /Pages 2 0 R>>",
        f"<</Type/Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 612 792]>>",
        "<</Type/Font /Subtype/Type1 /BaseFont/Helvetica>>",
    ]
    for page in pages:
        shown = " ".join(f"({line}) '" for line in page)
        content = page if page == PICTURE else f"BT /F 10 Tf 14 TL 50 750 Td {shown} ET"
        fonts = "/Resources <</Font <</F 3 0 R>>>>"
        objects.append(f"<</Type/Page /Parent 2 0 R {fonts} /Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(content)}>> stream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj {one} endobj\n" for number, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer <</Root 1 0 R {trailer}>>\n%%EOF\n".encode()


def as_word(document):
    document.save(out := io.BytesIO())
    return out.getvalue()


def word_of(*paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    return document


def as_html(body):
    return (
        "<!doctype html><html><head><meta charset='utf-8'><style>p {color: red}</style></head>"
        "<body><nav><a href='/'>Home</a> <a href='/shop'>Shop</a></nav>"
        f"<article>{body}</article><footer>All rights reserved</footer>"
        "<script>track()</script></body></html>"
    )


def test_a_pdf_gives_paragraphs_without_its_running_lines(read):
    bodies = [
        [
            "Harbour rules",
            "Every boat that enters the well-kept harbour after dark has to show a lan-",
            "tern, and its master has to report to the office of the well-",
        ],
        [
            "kept harbour before noon on the following day, unless there is a storm over",
            "Stone Bay.",
            "Fees are due on arrival, and are the same for all boats of under twelve metres:",
        ],
        ["1. Ten pounds for a night.", "2. Fifty pounds for a week, to be paid in advance."],
    ]
    pages = [
        [f"Port Authority handbook, page {number}", *body, "Confidential", f"- {number} -"]
        for number, body in enumerate(bodies, 7)
    ]
    assert read("rules.PDF", as_pdf(pages)) == [
        [
            "Harbour rules",
            "Every boat that enters the well-kept harbour after dark has to show a lantern, and "
            "its master has to report to the office of the well-kept harbour before noon on the "
            "following day, unless there is a storm over Stone Bay.",
            bodies[1][2],
            *bodies[2],
        ]
    ]


def test_a_word_file_gives_its_body_and_tables_with_changes_accepted(read):
    document = word_of(FIRST)
    document.sections[0].header.paragraphs[0].text = "Confidential"
    cells = document.add_table(1, 3).rows[0].cells
    cells[0].merge(cells[1]).text = "Merged"
    cells[2].text = "Last\tcell"
    changed = (
        f"<w:p xmlns:w='{word.WORD[1:-1]}'><w:r><w:t>It is </w:t></w:r>"
        "<w:del><w:r><w:delText>wrong</w:delText></w:r></w:del>"
        "<w:moveFrom><w:r><w:t>moved</w:t></w:r></w:moveFrom>"
        "<w:ins><w:r><w:t>right.</w:t></w:r></w:ins></w:p>"
    )
    document.add_paragraph(SECOND)._p.addprevious(parse_xml(changed))
    document.add_paragraph("Contents 3")._p.style = "TOC1"
    assert read("a.docx", as_word(document)) == [
        [FIRST, "Merged", "Last cell", "It is right.", SECOND]
    ]


@pytest.mark.parametrize("name", ["a.html", "a.htm.gz", "download"])
def test_a_web_page_gives_its_article(read, name):
    body = f"<h2>Café &amp; quay</h2><p>{FIRST} {SECOND}<sup><a href='#note'>[1]</a></sup></p>"
    body += f"<p>{SECOND} It <b>never</b> <a href='/x'>stops</a>.</p><ul><li>{FIRST}</li></ul>"
    page = as_html(body).encode()
    assert read(name, gzip.compress(page) if name.endswith("gz") else page) == [
        ["Café & quay", f"{FIRST} {SECOND}", f"{SECOND} It never stops.", FIRST]
    ]


def test_a_plain_web_page_keeps_its_lists(read):
    paragraphs = "".join(f"<p>{number}. {FIRST} {SECOND}</p>" for number in range(4))
    page = f"<html><body>{paragraphs}<ul><li>Moor at the quay</li></ul></body></html>"
    assert read("a.html", page)[0][-1] == "Moor at the quay"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_markdown_file_is_one_document_of_its_prose(read, ending):
    text = (
        "---\ntitle: Rules\ntags: [a]\n---\n<!-- draft -->\n# Harbour *rules* {#top}\n\n"
        "Show a [lantern](http://localhost/x)\nor call `help`. ![logo](a.png)\n\n"
        "```sh\nrm notes\n```\n\n- One\n> Two\n\n| Fee | Due |\n|---|---|\n| Ten | Now |\n\n"
        "<p align=center>Three</p>\n"
    )
    paragraphs = ["Harbour rules", "Show a lantern or call help.", "One", "Two"]
    paragraphs += ["Fee", "Due", "Ten", "Now", "Three"]
    assert read("a.md", text.replace("\n", ending)) == [paragraphs]
    assert read("a.md", text, data_format="text")[0][0].startswith("---")


@pytest.fixture
def folder(write):
    write("a.pdf", as_pdf([[FIRST, SECOND]]))
    write("b.docx", as_word(word_of(FIRST, SECOND)))
    write("c.html", as_html(f"<p>{FIRST}</p><p>{SECOND}</p>"))
    write("d.md", f"**{FIRST}**\n\n{SECOND}")
    return write("e.txt", f"{FIRST}\n{SECOND}").parent


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_mixed_folder_gives_a_document_for_each_file(folder, build, monkeypatch, workers):
    monkeypatch.setattr(extracting, "BYTES_WORTH_A_WORKER", 1)
    store = build(folder, workers=workers)
    assert store.tokens.tolist() == 5 * store.tokenizer.encode(f"{FIRST} {SECOND}")[0].tolist()
    assert store.manifest.documents == 5


def test_a_file_is_extracted_once(folder, write, build, tmp_path, monkeypatch):
    build(folder)
    for kind in ("pdf", "docx", "html"):
        monkeypatch.setitem(extraction.EXTRACTORS, kind, None)
    (folder / "a.pdf").rename(folder / "renamed.pdf")
    write("d.md", "River stone.")
    other = train_tokenizer([str(folder)], ReadSettings(), 80, tmp_path / "cache")
    assert build(folder, tokenizer=other).manifest.documents == 5


def test_all_unreadable_files_are_named_at_once_or_passed_over(folder, write, build):
    bad = {
        "scan.pdf": (as_pdf([PICTURE, PICTURE, [FIRST]]), "OCR"),
        "locked.pdf": (as_pdf([[FIRST]], LOCK), "password"),
        "cut.pdf": (as_pdf([[FIRST]])[:60], "cut off"),
        "empty.pdf": (b"", "cut off"),
        "locked.docx": (word.ENCRYPTED_OR_OLD + bytes(500), "password"),
        "cut.docx": (as_word(word_of(FIRST))[:500], "cut off"),
        "slides.pptx": (b"PK\x03\x04", "not read"),
        "latin.md": ("Café".encode("cp1252"), "encoding"),
    }
    for name, (content, _) in bad.items():
        write(name, content)
    with pytest.raises(UserError, match="skip_bad_records") as refusal:
        build(folder)
    lines = str(refusal.value).splitlines()
    for name, (_, cause) in bad.items():
        assert any(name in line and cause in line for line in lines), name
    facts = build(folder, skip_bad_records=True).manifest
    assert (facts.documents, facts.skipped_records) == (5, len(bad))


def test_files_past_the_limits_are_refused_before_they_are_read(read, monkeypatch):
    monkeypatch.setattr(docx, "Document", None)
    monkeypatch.setattr(word, "MAX_UNPACKED_BYTES", 10_000)
    monkeypatch.setattr(markup, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * 10_001)
    files = {
        "long.pdf": as_pdf([[]] * (pdf.MAX_PAGES + 1)),
        "large.docx": packed.getvalue(),
        "large.html.gz": gzip.compress(b" " * 10_001),
        "large.md": " " * 10_001,
    }
    for name, content in files.items():
        with pytest.raises(UserError, match="limit"):
            read(name, content)


def test_real_contracts_lose_their_footers_and_keep_their_words(real_data):
    import pypdfium2

    paths = sorted((real_data / "documents/contracts").glob("*.pdf"))
    assert paths
    for path in paths:
        text = " ".join(text for _, text in read_paragraphs(InputFile(path, ReadSettings())))
        pages = [page.get_textpage().get_text_bounded() for page in pypdfium2.PdfDocument(path)]
        assert all("Source:" in page for page in pages) and "Source:" not in text
        assert len(text.split()) > 0.9 * len(" ".join(pages).split())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.txt", f"__label__a {FIRST}\n\n__label__a __label__b , {SECOND}\n"),
        ("a.json", json.dumps({"label": {"0": 1, "5": 2}, "text": {"0": FIRST, "5": SECOND}})),
    ],
)
def test_fasttext_and_pandas_files_give_their_rows_without_labels(read, name, content):
    assert read(name, content) == [[FIRST], [SECOND]]


def test_a_search_corpus_gives_titles_too(read):
    record = {"_id": "1", "title": "Harbour", "text": FIRST}
    assert read("corpus.jsonl", json.dumps(record)) == [["Harbour", FIRST]]
