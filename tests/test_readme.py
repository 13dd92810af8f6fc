"""The README's first example, as it is typed: from documents and a spreadsheet to labelled rows."""

import csv
import random
import re
import shlex
from pathlib import Path

import docx
import openpyxl
import torch
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM

import kit

README = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
TOPICS = {"pets": ["cat", "dog"], "wild": ["lemur", "panda"]}
OTHERS = [word for word in kit.WORDS if not any(word in own for own in TOPICS.values())]


def ticket(topic, rng):
    return " ".join(rng.sample([*rng.choices(OTHERS, k=6), *rng.choices(TOPICS[topic], k=3)], 9))


def write_documents(folder, rng):
    folder.mkdir()
    for number in range(6):
        prose = " ".join(f"{ticket(topic, rng).capitalize()}." for topic in 3 * list(TOPICS))
        word = docx.Document()
        word.add_paragraph(prose)
        word.save(folder / f"{number}.docx")
        (folder / f"{number}.md").write_text(f"# Oslo\n\n{ticket('pets', rng)}.\n", "utf-8")


def write_default_model(tokenizer):
    """A folder of the hub model's name takes its place, so that nothing is downloaded."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(num_hidden_layers=1, initializer_range=0.1, **sizes)
    config.vocab_size = len(tokenizer)
    config.pad_token_id = tokenizer.pad_token_id
    torch.manual_seed(0)
    for part in (BertForMaskedLM(config), tokenizer):
        part.save_pretrained("google-bert/bert-base-uncased")


def test_the_two_commands_label_new_rows(text, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    write_default_model(text["tokenizer"])
    write_documents(Path("company-docs"), rng)
    book = openpyxl.Workbook()
    book.active.append(["Text", "Category"])
    for topic in 200 * list(TOPICS):
        book.active.append([ticket(topic, rng), topic])
    book.save("tickets.xlsx")
    new = [(f"{number:03}", ticket(topic, rng)) for number, topic in enumerate(10 * list(TOPICS))]
    with Path("new-tickets.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("id", "text"), *new])

    outputs = []
    for line in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)[0].splitlines():
        status, out, err = command(*shlex.split(line)[3:])
        assert status == 0, err
        outputs.append(out)
    trained, _ = outputs
    assert "95% interval" in trained and "predict runs/mine/glue/models/tickets" in trained

    with Path("labelled.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [(row["id"], row["text"]) for row in rows] == new
    assert [row["prediction"] for row in rows] == 10 * list(TOPICS)
    assert all(0.5 < float(row["confidence"]) <= 1 for row in rows)
