"""The README's commands, as they are typed."""

import csv
import json
import random
import re
import shlex
import shutil
from pathlib import Path

import docx
import openpyxl
import torch
from transformers import AutoModel, AutoTokenizer, BertConfig, BertForMaskedLM

import kit
from glue_eval.cli import main as glue_main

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


def readme_command(fragment):
    """Returns the words after the module's name in the README's command that has this fragment."""
    lines = README.replace("\\\n", " ").splitlines()
    (line,) = [line for line in lines if line.startswith("python -m") and fragment in line]
    return shlex.split(line, comments=True)[3:]


def test_the_other_jobs_run_as_typed(text, tmp_path, monkeypatch, command):
    """Each is made small by flags that it does not already have."""
    monkeypatch.chdir(tmp_path)
    write_default_model(text["tokenizer"])
    shutil.copy(text["train_data"], "MY_TEXT")
    small = ["--batch-size", 8, "--seq-length", 32, "--eval-rows", 8, "--split", "85,15"]
    sizes = ["--hidden-size", 32, "--num-attention-heads", 2, "--vocab-size", 200]

    status, _, err = command(*readme_command("modern.yaml"), *small, *sizes, "--train-tokens", 2048)
    assert status == 0, err
    assert AutoModel.from_pretrained("runs/new/model").config.model_type == "modernbert"

    staged = [word.replace("100M", "6144") for word in readme_command("--continual-learning")]
    status, _, err = command(*staged, *small, "--presplit-sentences")
    assert status == 0, err
    last = kit.metrics(Path("runs/mix"), "valid")[-1]
    assert last["stage"] == "stage-3" and last["loss"].keys() == {"mlm", "rg", "so", "tf_idf"}

    rng = random.Random(0)
    rows = [f"{n}\t{ticket('pets', rng)}\t{ticket(topic, rng)}\t" for n, topic in enumerate(TOPICS)]
    rte = f"index\tsentence1\tsentence2\tlabel\n{rows[0]}entailment\n{rows[1]}not_entailment\n"
    Path("glue/RTE").mkdir(parents=True)
    for split in ("train", "dev"):
        Path(f"glue/RTE/{split}.tsv").write_text(rte, "utf-8")
    words = [word.replace("runs/mine", "runs/mix") for word in readme_command("glue-quick.yaml")]
    assert glue_main([*words, "--tasks", "rte", "--data-dir", "glue"]) == 0
    assert json.loads(Path("runs/mix-glue/results.json").read_bytes())["tasks"]["rte"]["rows"] == 2
