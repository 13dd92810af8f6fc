"""Runs every `sh` and `python` block of the README and the guides, in order, at toy size.

The commands run as they are typed, except that budgets and layers shrink. A mock hub serves toy
models under the real names, and the working folder has small copies of the packaged configs.
"""

import csv
import json
import random
import re
import shlex
import subprocess
import threading
import tomllib
from http.server import HTTPServer
from pathlib import Path

import docx
import pytest
import torch
import transformers
import yaml
from sentence_transformers import SentenceTransformer
from torch.distributed.run import get_args_parser

import glue_eval.cli
import kit
import pretrain.cli
from mock_hub import MockHub

ROOT = Path(__file__).parents[1]
PROGRAMS = {"pretrain": pretrain.cli.main, "glue_eval": glue_eval.cli.main}
ENCODERS = ["google-bert/bert-base-uncased", "google/bert_uncased_L-2_H-128_A-2"]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

BUDGET = re.compile(r"(?<![\w-])\d+[kMB]\b")
TOKENS = 1024
RUN = {"batch_size": 8, "seq_length": 32, "eval_rows": 4, "train_tokens": TOKENS}
NEW_MODEL = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "compile": False}
TUNING = {"max_epochs": 1, "lr": 1e-3, "seeds": [1]}
ERNIE = {"train_tokens": 30 * 512, "seq_length": 64, "discourse_markers": kit.MARKERS}
SMALLER = {
    "classify.yaml": {"batch_size": 8},
    "domain.yaml": RUN | {"glue": TUNING},
    "search.yaml": RUN,
    "smaller.yaml": RUN,
    "modern.yaml": RUN | NEW_MODEL | {"vocab_size": 600},
    "eight-gpus.yaml": RUN | NEW_MODEL | {"vocab_size": 600, "num_workers": 0},
    "ernie2.yaml": RUN | NEW_MODEL | ERNIE,
}


def read_rows(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def write_rows(name, *rows, **dialect):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, **dialect).writerows(rows)


def write_inputs():
    """Write the user's files that the pages name, from the sample tickets. Return their text."""
    tickets = read_rows(ROOT / "pretrain/samples/tickets.csv")
    labelled = [(row["text"], row["label"]) for row in tickets if row["label"]]
    texts = [row["text"] for row in tickets if not row["label"]]
    rng = random.Random(0)

    def prose():
        first, *rest = rng.sample(texts, 8)
        return " ".join(
            [first, *(f"{rng.choice(kit.MARKERS)}, {text}" for text in rest[:2]), *rest[2:]]
        )

    for folder in ("documents", "february", "corpus/wiki"):
        Path(folder).mkdir(parents=True)
        for number in range(24):
            Path(folder, f"{number}.md").write_text(prose(), "utf-8")
    word = docx.Document()
    word.add_paragraph(prose())
    word.save("documents/terms.docx")

    write_rows("clauses.csv", ("text", "label"), *labelled)
    write_rows("february.csv", ("text", "label"), *((f"Hello. {t}", c) for t, c in labelled[:12]))
    write_rows("pairs.csv", ("query", "document"), *((text, prose()) for text in texts[:40]))
    write_rows("queries/dev.csv", ("query", "document"), *((t, prose()) for t in texts[40:80]))
    classes = ("entailment", "not_entailment")
    rte = [(number, *texts[number : number + 2], classes[number % 2]) for number in range(8)]
    for split in ("train", "dev"):
        header = ("index", "sentence1", "sentence2", "label")
        write_rows(f"glue/RTE/{split}.tsv", header, *rte, delimiter="\t")
    return [row["text"] for row in tickets] + kit.MARKERS


def write_configs():
    def write(folder, name, changes):
        values = yaml.safe_load((ROOT / folder / name).read_bytes())
        for block in {"for_embedder", "for_encoder", "base"} & values.keys():
            values[block] |= RUN
        kit.write_config(Path(name), **values | changes)

    for name, changes in SMALLER.items():
        write("configs", name, changes)
    glue = TUNING | {"tasks": ["rte"], "data_dir": "glue", "max_seq_length": 32}
    write("evaluate/config", "glue-quick.yaml", glue)
    variants = {"mlm": {"modes": "mlm"}, "sum": {"schedule": "sum"}}
    write("configs", "study.yaml", {"seeds": [1], "glue": glue, "variants": variants})


def write_models(folder, texts):
    words = {word for text in texts for word in re.findall(r"\w+|\S", text.lower())}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    tokenizer = transformers.BertTokenizer({word: id for id, word in enumerate(vocabulary)})
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    for name, layers in [*((name, 1) for name in ENCODERS), ("deep", 2)]:
        config = transformers.BertConfig(
            vocab_size=len(vocabulary), num_hidden_layers=layers, **sizes
        )
        transformers.BertForMaskedLM(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    embedder = SentenceTransformer(str(folder / "deep"), device="cpu")
    embedder.save(str(folder / EMBEDDER), create_model_card=False)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Enter a folder with the pages' inputs. A page's HTTP server runs in a thread."""
    monkeypatch.chdir(tmp_path)
    write_configs()
    write_models(tmp_path / "hub/models", write_inputs())
    servers, serve = [], HTTPServer.serve_forever

    def serve_in_thread(server):
        servers.append(server)
        threading.Thread(target=serve, args=(server, 0.02), daemon=True).start()

    with MockHub(tmp_path / "hub") as hub:
        hub.patch(monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(HTTPServer, "serve_forever", serve_in_thread)
        yield
    for server in servers:
        server.shutdown()
        server.server_close()


def run_line(line, capsys):
    """Run one line of a shell block, and return its standard output."""
    match shlex.split(BUDGET.sub(str(TOKENS), line), comments=True):
        case []:
            return ""
        case ["python", "-m", module, *flags]:
            pass
        case ["torchrun", *words]:  # Other tests start real ranks.
            launch = get_args_parser().parse_args(words)
            assert launch.module
            module, flags = launch.training_script, launch.training_script_args
        case ["curl", *words]:
            assert any(word.startswith("http://127.0.0.1:") for word in words)
            return subprocess.check_output(["curl", *words], text=True, timeout=60)
        case ["pip", "install", target]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            assert target in [".", *(f".[{extra}]" for extra in project["optional-dependencies"])]
            return ""
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text("utf-8")
            return ""
        case _:
            pytest.fail("this test does not know how to run that program")
    capsys.readouterr()
    status = PROGRAMS[module](flags)
    out, err = capsys.readouterr()
    if "--min-accuracy" in flags:  # The guide says that the sample is too small for this.
        assert status == 2 and "promise" in err, err
        return out
    assert status == 0, err
    for flag in {"--save", "--to"} & set(flags):
        assert Path(flags[flags.index(flag) + 1]).exists()
    return out


def test_the_readme_and_the_guides_run_as_typed(workspace, capsys):
    port, outputs = str(kit.free_port()), {}
    for page in kit.guides():
        blocks = re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        assert blocks, f"{page.name} has no commands"
        names = {"__name__": "__main__"}
        for language, block in blocks:
            block = block.replace("8000", port).replace("--keep-layers 3", "--keep-layers 1")
            for step in block.replace("\\\n", "").splitlines() if language == "sh" else [block]:
                try:
                    if language == "sh":
                        outputs[step] = run_line(step, capsys)
                    else:
                        exec(step, names)
                except BaseException as error:
                    error.add_note(f"In {page.name}:\n{step}")
                    raise

    # Each way of shipping the classifier gives the answers of the run's own model.
    new = read_rows("new-tickets.csv")
    assert [(row["id"], row["text"]) for row in read_rows("from-hub.csv")] == [
        (row["id"], row["text"]) for row in new
    ]
    expected = pretrain.load_predictor("runs/tickets")([row["text"] for row in new])
    for row, answer in zip(read_rows("from-hub.csv"), expected, strict=True):
        assert row["prediction"] == answer["prediction"]
        assert float(row["confidence"]) == pytest.approx(answer["confidence"], abs=1e-3)
    [request] = [line for line in outputs if line.startswith("curl")]
    texts = json.loads(shlex.split(request)[-1])
    assert json.loads(outputs[request]) == pretrain.load_predictor("served")(texts)
    stages = {line["stage"] for line in kit.metrics(Path("runs/ernie2"), "valid")}
    assert stages == {"capitals", "keywords", "order", "distance", "discourse"}
    assert json.loads(Path("runs/ernie2-glue/results.json").read_bytes())["tasks"]["rte"]["rows"]


@pytest.mark.slow
def test_each_job_computes_on_a_gpu(workspace, any_gpu, capsys):
    def gpu_work():
        if any_gpu:
            return any_gpu.calls["linear"]
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    def run(flags):
        before = gpu_work()
        out = run_line(f"python -m pretrain {flags}", capsys)
        assert gpu_work() > before, flags
        return out

    run_line("python -m pretrain sample", capsys)
    run("review new-tickets.csv --to first.csv --rows 4")
    assert len(read_rows("first.csv")) == 4

    run("--config classify.yaml --labels tickets.csv --save run --num-workers 0")
    run("review run --to sheet.csv --rows 10")
    classes = {row["label"] for row in read_rows("clauses.csv")}
    assert {row["suggestion"] for row in read_rows("sheet.csv")} & classes
    run("extend run --labels february.csv")
    verdict = json.loads(Path("run/verdict.json").read_bytes())
    assert verdict["promoted"] in (True, False) and 0 <= verdict["low"] <= verdict["high"] <= 1

    Path("documents/odd.md").write_text("The zebra is made of recycled plastic.", "utf-8")
    hits = json.loads(run(f"search {EMBEDDER} 'zebra plastic' --in documents --json"))
    assert hits[0]["file"].endswith("odd.md")
