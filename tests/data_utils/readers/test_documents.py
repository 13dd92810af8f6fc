"""PDF, Word, HTML, Markdown and e-mail files as a corpus."""

import gzip
import io
import json
import mailbox
import zipfile
from email.message import EmailMessage

import docx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from data_utils.building import extracting
from data_utils.prepare import train_tokenizer
from data_utils.readers import extraction, mail, markup, pdf, word
from data_utils.readers.documents import read_paragraphs
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.support.errors import UserError
from kit import as_pdf

PICTURE = "q 500 0 0 700 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q"
LOCK = f"/Encrypt <</Filter/Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}>>>"
FIRST = "The harbour master lights the lantern every evening before the boats come home."
SECOND = "In winter the village gathers at the window to watch the thunder over the meadow."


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
        f"<w:p {nsdecls('w')}><w:r><w:t>It is </w:t></w:r>"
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


def test_xhtmls_empty_tags_hide_no_text(read):
    page = f"<html><head><title/><script src='a.js'/></head><body><p>{FIRST}</p></body></html>"
    assert read("a.xhtml", page) == [[FIRST]]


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


WRAPPED = [
    "Every boat that enters the harbour after dark has to show a lan-",
    "tern, and its master has to report to the office of the harbour",
    "before noon on the following day, unless there is a storm over",
    "the bay, in which case the report is due within a period of some",
    "twelve hours after the wind has dropped and the flag has come down,",
] * 5


@pytest.mark.parametrize(
    "numbered",
    [
        lambda number, line: [f"{number + 230} {line}"],
        lambda number, line: [f"{line} {number}"],
        lambda number, line: [f"{(number - 1) % 23 + 1} {line}"],
        lambda number, line: [line if number % 5 else f"{number} {line}"],
        lambda number, line: [f"{number:03}", line],
    ],
    ids=["left", "right", "restarting", "every fifth", "on their own lines"],
)
def test_line_numbers_stay_out_of_a_pdfs_sentences(read, numbered):
    lines = [numbered(number, line) for number, line in enumerate(WRAPPED, 1)]
    pages = [[line for group in page for line in group] for page in (lines[:23], lines[23:])]
    assert read("a.pdf", as_pdf(pages)) == [[" ".join(WRAPPED).replace("- ", "")]]


def test_a_column_of_line_numbers_is_left_out(read):
    lines = [(70, row, line) for row, line in enumerate(WRAPPED)]
    numbers = [(500, row, row + 1) for row in range(len(WRAPPED))]
    for items in (numbers + lines, lines + numbers):
        page = " ".join(f"BT /F 10 Tf {x} {750 - 14 * row} Td ({s}) Tj ET" for x, row, s in items)
        assert read("a.pdf", as_pdf([page])) == [[" ".join(WRAPPED).replace("- ", "")]]


def test_a_pdfs_numbered_lists_and_tables_keep_their_numbers(read):
    lines = [
        f"{year} Boats that moored at the quay in all: {year - 2000}" for year in range(2015, 2022)
    ]
    lines += [f"{count} spoons of salt" for count in range(1, 7)] + [FIRST]
    assert " ".join(read("a.pdf", as_pdf([[SECOND, *lines]]))[0]) == " ".join([SECOND, *lines])


def test_accents_that_a_pdf_draws_over_letters_are_composed(read):
    # In the standard encoding: \302 acute, \310 dieresis, \313 cedilla, \317 caron, \365 dotless i.
    shown = (
        r"[(Une id) -110 (\302) 443 (ee na) 28 (\310) 305 (\365ve du gar) -80 (\313) 413 (con Dvo)"
        r" (\317) 333 (rak, it\302s \301a\301, dit ) -170] TJ"
        r" 2.5 Ts (\302) Tj 0 Ts [500 (Emile.)] TJ"
    )
    assert read("a.pdf", as_pdf([f"BT /F 10 Tf 50 750 Td {shown} ET"])) == [
        ["Une idée naïve du garçon Dvořak, it´s `a`, dit Émile."]
    ]


def test_each_scanned_page_is_a_bad_record(write, build, sentences):
    logo = PICTURE.replace("500 0 0 700", "50 0 0 70") + " BT /F 9 Tf 50 750 Td (River.) Tj ET"
    path = write("a.pdf", as_pdf([logo, PICTURE, [FIRST], PICTURE, [SECOND]]))
    with pytest.raises(UserError, match=r"a\.pdf.*page 2.*OCR"):
        build(path)
    store = build(path, skip_bad_records=True)
    assert (store.manifest.skipped_records, len(sentences(store))) == (2, 3)
    with pytest.raises(UserError, match=r"a\.pdf.*page 2.*OCR"):  # Now from the cache.
        build(path)


@pytest.mark.parametrize("strict", [False, True])
def test_a_word_file_gives_only_what_word_shows(read, strict):
    document = word_of()
    document.styles.add_style("Note", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    document.styles.add_style("Advice", WD_STYLE_TYPE.PARAGRAPH).font.hidden = True
    derived = document.styles.add_style("More advice", WD_STYLE_TYPE.PARAGRAPH)
    derived.base_style = document.styles["Advice"]
    paragraph = document.add_paragraph("Fees ")
    paragraph.add_run("secretly ").font.hidden = True
    paragraph.add_run("never ", "Note")
    paragraph.add_run("rise.", "Note").font.hidden = False
    document.add_paragraph("Delete this advice.", derived)
    ruby = (
        f"<w:r {nsdecls('w')}><w:ruby><w:rt><w:r><w:t>みなと</w:t></w:r></w:rt>"
        "<w:rubyBase><w:r><w:t>港</w:t></w:r></w:rubyBase></w:ruby></w:r>"
    )
    document.add_paragraph()._p.append(parse_xml(ruby))
    transitional = b"schemas.openxmlformats.org/wordprocessingml/2006"
    namespace = b"purl.oclc.org/ooxml/wordprocessingml" if strict else transitional
    saved = zipfile.ZipFile(io.BytesIO(as_word(document)))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in saved.namelist():
            archive.writestr(name, saved.read(name).replace(transitional, namespace))
    assert read("a.docx", packed.getvalue()) == [["Fees rise.", "港"]]


@pytest.mark.parametrize(
    "item", ["<div><p>{}</p>", "<div>{}", "<font size=2><p>{}", "<span><b>{}<br>", "<ul><li>{}"]
)
@pytest.mark.parametrize("count", [60, 700])
def test_unclosed_tags_lose_no_text(read, item, count):
    lines = [f"Rule {number}. {FIRST}" for number in range(count)]
    assert read("a.html", "<html><body>" + "".join(map(item.format, lines))) == [lines]


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("iso-8859-1", "cp1252", "“Moor” costs €5 – a café’s price."),
        ("gb2312", "gbk", "陶喆和朱镕基到了港口。"),
        ("shift_jis", "cp932", "①髙橋さんは港にいる。"),
        ("ks_c_5601-1987", "cp949", "똠방각하가 항구에 왔다."),
    ],
)
def test_pages_and_mail_are_decoded_as_a_browser_does(read, label, codec, text):
    page = f"<html><head><meta charset={label}></head><body><p>{FIRST} {text}</p>"
    assert read("a.html", page.encode(codec)) == [[f"{FIRST} {text}"]]
    message = f"Content-Type: text/plain; charset={label}\n\n{text}"
    assert read("a.eml", message.encode(codec)) == [[text]]


@pytest.mark.parametrize("opening", ["Moor here.", "Part one: the quay", "Note: moor here."])
def test_markdown_that_opens_with_a_rule_keeps_its_text(read, opening):
    assert read("a.md", f"---\n{opening}\n\n{FIRST}\n\n---\n\n{SECOND}") == [
        [opening, FIRST, SECOND]
    ]


def test_markdown_keeps_deep_lists_and_html_with_control_characters(read):
    items = [f"Level {depth}" for depth in range(15)]
    text = "".join(f"{'  ' * depth}- {item}\n" for depth, item in enumerate(items))
    text += "\n<div>\x0c<p>Ten\x0bpounds</p>\x01</div>\n"
    assert read("a.md", text) == [[*items, "Ten pounds"]]


def messages():
    """Return messages in the usual MIME layouts, and the paragraphs of each."""
    plain, both, web, reply = made = [EmailMessage() for _ in range(4)]
    plain.set_content(f"{FIRST} Café.\n\nFrom here on, moor at the quay.", cte="quoted-printable")
    both.set_content(SECOND, cte="base64")
    both.add_alternative(f"<p>{SECOND}</p>", subtype="html")
    both.add_attachment("Not a part of the body.", filename="notes.txt")
    both.add_attachment(b"\x89PNG", "image", "png", disposition="inline")
    both.add_attachment("After the picture.", disposition="inline")
    web.set_content(f"<style>p {{}}</style>Fees &amp; dues<div>{FIRST}</div>", subtype="html")
    reply.set_content(f"Agreed.\n\n> {FIRST[:51]}\n> {FIRST[52:]}")
    for message in made:
        message["From"], message["Subject"] = "master@example.org", "Rules"
    return made, [
        [f"{FIRST} Café.", "From here on, moor at the quay."],
        [SECOND, "After the picture."],
        ["Fees & dues", FIRST],
        ["Agreed.", FIRST],
    ]


@pytest.mark.parametrize("name", ["a.eml", "1700000000.M1P2.host"])
def test_a_message_gives_its_decoded_body(read, name):
    for message, paragraphs in zip(*messages(), strict=True):
        assert read(name, message.as_bytes().replace(b"\n", b"\r\n")) == [paragraphs]


@pytest.mark.parametrize("name", ["a.mbox", "Inbox", "2024-May.txt.gz"])
def test_an_mbox_gives_a_document_for_each_message(read, tmp_path, name):
    made, expected = messages()
    box = mailbox.mbox(tmp_path / "box")
    for message in made:
        box.add(message)
    box.close()
    content = (tmp_path / "box").read_bytes()
    assert read(name, gzip.compress(content) if name.endswith("gz") else content) == expected


def test_an_unreadable_message_is_a_bad_record(write, build):
    bodies = [
        b"\nRiver stone.",
        b"Content-Type: text/plain; charset=utf-8\n\nCaf\xe9 window.",
        b"Content-Type: application/pkcs7-mime\n\nMIAGCSqG",
        b"\nWinter garden.",
    ]
    separator = b"From - Mon May  6 10:00:00 2024\n"
    path = write("a.mbox", b"".join(separator + body + b"\n\n" for body in bodies))
    with pytest.raises(UserError, match=r"number 2.*UTF-8"):
        build(path)
    manifest = build(path, skip_bad_records=True).manifest
    assert (manifest.documents, manifest.skipped_records) == (2, 2)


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
        "scan.pdf": (as_pdf([PICTURE, PICTURE]), "OCR"),
        "locked.pdf": (as_pdf([[FIRST]], LOCK), "password"),
        "cut.pdf": (as_pdf([[FIRST]])[:60], "cut off"),
        "empty.pdf": (b"", "cut off"),
        "locked.docx": (word.ENCRYPTED_OR_OLD + bytes(500), "password"),
        "cut.docx": (as_word(word_of(FIRST))[:500], "cut off"),
        "slides.pptx": (b"PK\x03\x04", "unsupported"),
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
    monkeypatch.setattr(word, "MAX_XML_BYTES", 10_000)
    monkeypatch.setattr(mail, "MAX_MESSAGE_BYTES", 10_000)
    monkeypatch.setattr(markup, "MAX_MARKDOWN_MARKS", 100)
    monkeypatch.setattr(markup, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * 10_001)
    files = {
        "long.pdf": as_pdf([[]] * (pdf.MAX_PAGES + 1)),
        "large.docx": packed.getvalue(),
        "large.html.gz": gzip.compress(b" " * 10_001),
        "large.md": " " * 10_001,
        "list.md": "- a\n" * 101,
        "large.eml": "Subject: a\n\n" + "b\n" * 5000,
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
