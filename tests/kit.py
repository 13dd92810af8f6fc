"""Small corpora, models and runs for the tests, and ways to launch real processes on loopback."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import pretrain
from pretrain.training.setup import OneProcess, set_up

CORPUS_TASKS = [
    *("mlm", "sbo", "cap", "wlen", "tf", "tf_idf", "tdr", "tgs", "tc"),
    *("nsp", "so", "psp", "sd", "sc", "reorder", "rg", "fs", "discourse"),
]
MARKERS = ["However", "Therefore", "Meanwhile"]
WORDS = [
    *("ant", "bee", "cat", "dog", "eagle", "ferret", "giraffe", "hedgehog"),
    *("ibis", "jackal", "koala", "lemur", "mole", "newt", "otter", "panda"),
]
NAMES = ["Oslo", "Paris", "Quito", "Rome"]
TINY = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "batch_size": 8,
    "seq_length": 48,
    "lr": 1e-3,
    "eval_rows": 8,
    "split": "85,15",
}
STEP = TINY["batch_size"] * TINY["seq_length"]


def telltale_documents(count=60, sentences=(2, 30), seed=0):
    """Each sentence opens with its document's number and its own, unless a marker comes first."""
    rng = random.Random(seed)
    documents = []
    for number in range(count):
        own = rng.sample(WORDS, 6) + rng.sample(NAMES, 1)
        documents.append([])
        for place in range(rng.randint(*sentences)):
            marker = f"{rng.choice(MARKERS)}, " if place and rng.random() < 0.2 else ""
            words = " ".join(rng.choices(own, k=rng.randint(2, 9)))
            documents[-1].append(f"{marker}d{number} s{place} {words} .")
    return documents


def write_corpus(path, documents):
    path.write_text(
        "\n\n".join("\n".join(sentences) for sentences in documents) + "\n", encoding="utf-8"
    )
    return str(path)


def as_pdf(pages, trailer=""):
    """Each page is its lines, or raw operators. PDFium needs no table of offsets."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<</Type/Catalog /Pages 2 0 R>>",
        f"<</Type/Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 612 792]>>",
        "<</Type/Font /Subtype/Type1 /BaseFont/Helvetica>>",
    ]
    for page in pages:
        shown = " ".join(f"({line}) '" for line in page)
        content = page if isinstance(page, str) else f"BT /F 10 Tf 14 TL 50 750 Td {shown} ET"
        fonts = "/Resources <</Font <</F 3 0 R>>>>"
        objects.append(f"<</Type/Page /Parent 2 0 R {fonts} /Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(content)}>> stream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj {obj} endobj\n" for number, obj in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer <</Root 1 0 R {trailer}>>\n%%EOF\n".encode()


def save_tokenizer(kind, documents, folder):
    """A WordPiece, byte BPE or SentencePiece-style tokenizer, made without any of our code."""
    from tokenizers import (
        Tokenizer,
        decoders,
        models,
        normalizers,
        pre_tokenizers,
        processors,
        trainers,
    )
    from transformers import PreTrainedTokenizerFast

    text = [" ".join(sentences) for sentences in documents]
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if kind == "wordpiece":
        words = sorted(
            {word for line in text for word in line.lower().replace(",", " ,").split()}
            - {"hedgehog"}
        )
        pieces = [*specials, *words, "hedge", "##hog", "a", "extra", "##s"]
        tokenizer = Tokenizer(
            models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="<unk>")
        )
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            normalizers.Lowercase(),
            pre_tokenizers.BertPreTokenizer(),
        )
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.add_special_tokens(specials)
    elif kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(False),
            decoders.ByteLevel(),
        )
        tokenizer.train_from_iterator(
            text, trainers.BpeTrainer(vocab_size=170, special_tokens=specials)
        )
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
        )
        trainer = trainers.UnigramTrainer(
            vocab_size=120, special_tokens=specials, unk_token="<unk>"
        )
        tokenizer.train_from_iterator(text, trainer)
    pair = "<s> $A </s> $B:1 </s>:1" if kind == "wordpiece" else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)]
    )
    roles = dict(
        zip(
            ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"),
            specials,
            strict=True,
        )
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)
    return str(folder)


@dataclass
class Rig:
    """A run's parts, made as `train` makes them."""

    settings: object
    plan: object
    start: object
    data: object

    @classmethod
    def of(cls, **values):
        settings = pretrain.load_settings(
            **values if "stages" in values else {"train_tokens": "1M"} | values
        )
        run = set_up(settings, world=OneProcess())
        return cls(run.settings, run.plan, run.start, run.data)

    def rows(self, steps):
        for step in map(self.plan.step, range(steps)):
            yield from self.data.batcher.examples(step, range(step.stage.batch_size))

    def examples(self, steps):
        return [example for row in self.rows(steps) for example in row]

    def engine(self, world=None):
        from pretrain.training.distributed import World
        from pretrain.training.step import Engine

        return Engine(
            self.start.model(self.settings, self.plan.tasks), self.settings, world or World()
        )

    def work(self, number, rank=0, ranks=1):
        """The arguments of `Engine.train`."""
        step, batcher = self.plan.step(number), self.data.batcher
        return step, batcher.batches(step, rank, ranks), batcher.micro_batches(step, ranks)


def train(save, **values):
    pretrain.train(pretrain.load_settings(save=str(save), **values))
    return save


def metrics(run, split=None, timing=False):
    lines = [
        json.loads(line)
        for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    ]
    unstable = () if timing else ("tokens_per_s", "data_wait")
    return [
        {k: v for k, v in line.items() if k not in unstable}
        for line in lines
        if split in (None, line["split"])
    ]


def checkpoints(run):
    return sorted((run / "checkpoints").glob("step-*"))


def tensors(run):
    """Every tensor of the last checkpoint: encoder, heads and optimiser."""
    from safetensors.torch import load_file

    files = checkpoints(run)[-1].rglob("*.safetensors")
    return {
        f"{file.name}:{name}": value for file in files for name, value in load_file(file).items()
    }


def assert_same_run(a, b):
    ours, theirs = tensors(a), tensors(b)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []
    assert metrics(a) == metrics(b)


def write_config(path, **values):
    path.write_text(json.dumps(values, default=str), encoding="utf-8")  # JSON is YAML
    return str(path)


def guides():
    """Return the README and the pages in the first column of its table of guides."""
    readme = Path(__file__).parents[1] / "README.md"
    table = readme.read_text("utf-8").partition("| Guides |")[2]
    return [readme, *(readme.parent / name for name in re.findall(r"\n\| \[.*?\]\((.*?)\)", table))]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        str(ranks),
        *address,
        *options,
    ]


PRETRAIN = [sys.executable, "-m", "pretrain"]


class Process:
    """A child in its own session, with its output in a file. Leaving the block kills it."""

    def __init__(self, command, log, env=None, cwd=None):
        self.log = log
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        with log.open("wb") as stream:
            self.child = subprocess.Popen(
                list(map(str, command)),
                stdout=stream,
                stderr=stream,
                env=os.environ | loopback | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8", errors="replace")

    def children(self, recursive=False):
        return psutil.Process(self.child.pid).children(recursive)

    def kill(self):
        if self.child.poll() is None:
            for process in [psutil.Process(self.child.pid), *self.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.child.wait()

    def wait_until(self, condition, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert self.child.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def wait(self, timeout_s=300):
        return self.child.wait(timeout_s)


def run(command, log, **options):
    with Process(command, log, **options) as process:
        assert process.wait() == 0, process.output
    return process.output
