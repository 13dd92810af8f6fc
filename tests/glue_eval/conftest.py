"""A toy encoder and a toy GLUE, in which one word of each example gives its label away."""

import random

import pytest

from glue_eval import evaluate, load_settings

CUES = ["red", "green", "blue"]
FILLER = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]
NLI, ENTAILMENT = ["entailment", "neutral", "contradiction"], ["entailment", "not_entailment"]
# Each task's columns in the original layout, with T for a text and L for the label, and its labels.
LAYOUTS = {
    "CoLA": ("source L:label mark T:sentence", "01"),
    "SST-2": ("T:sentence L:label", "01"),
    "MRPC": ("L:Quality #1~ID #2~ID T:#1~String T:#2~String", "01"),
    "STS-B": ("index genre T:sentence1 T:sentence2 L:score", ["0.400", "2.500", "4.800"]),
    "QQP": ("id qid1 qid2 T:question1 T:question2 L:is_duplicate", "01"),
    "MNLI": ("index sentence1_parse T:sentence1 T:sentence2 label1 L:gold_label", NLI),
    "QNLI": ("index T:question T:sentence L:label", ENTAILMENT),
    "RTE": ("index T:sentence1 T:sentence2 L:label", ENTAILMENT),
    "WNLI": ("index T:sentence1 T:sentence2 L:label", "01"),
    "diagnostic": ("T:sentence1 T:sentence2", NLI),
}


def write_split(path, rows):
    """Row n has label number n % classes."""
    layout, labels = LAYOUTS[path.parent.name]
    columns, choose = layout.split(), random.Random(path.stem)
    is_test = path.stem.startswith(("test", "diagnostic"))
    if is_test:
        columns = ["index", *(column for column in columns if column.startswith("T:"))]
    lines = [[column.split(":")[-1].replace("~", " ") for column in columns]]
    for row in range(rows):
        cue, label = CUES[row % len(labels)], labels[row % len(labels)]
        cells = {
            "T:": " ".join([cue, *choose.choices(FILLER, k=choose.randint(1, 6))]),
            "L:": label,
        }
        lines.append([cells.get(column[:2], str(row)) for column in columns])
    path.parent.mkdir(parents=True, exist_ok=True)
    has_header = is_test or path.parent.name != "CoLA"
    path.write_text(
        "".join("\t".join(line) + "\n" for line in lines[not has_header :]), encoding="utf-8"
    )


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """No test finds the trials of another's baseline."""
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def toy_glue(tmp_path):
    folder = tmp_path / "glue"
    write_split(folder / "diagnostic" / "diagnostic.tsv", 6)
    for task in list(LAYOUTS)[:-1]:
        write_split(folder / task / "train.tsv", 48)
        for suffix in ("_matched", "_mismatched") if task == "MNLI" else ("",):
            write_split(folder / task / f"dev{suffix}.tsv", 12)
            write_split(folder / task / f"test{suffix}.tsv", 6)
    return folder


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """A function that saves a small random model of any family, with a word-level tokenizer."""
    import torch
    import transformers

    def make(family="bert", head="MaskedLM", seed=0, **options):
        folder = tmp_path_factory.mktemp(family)
        vocab = {
            word: n
            for n, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *CUES, *FILLER])
        }
        sizes = {
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 32,
        }
        sizes |= {
            "hidden_dim" if family == "distilbert" else "intermediate_size": 32,
            "initializer_range": 0.1,
        }
        ids = {
            "pad_token_id": 1,
            "bos_token_id": 2,
            "eos_token_id": 3,
            "cls_token_id": 2,
            "sep_token_id": 3,
        }
        config = transformers.AutoConfig.for_model(
            family, **{"vocab_size": len(vocab), **sizes, **ids, **options}
        )
        torch.manual_seed(seed)
        getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
        transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def toy_model(make_model):
    return make_model()


@pytest.fixture
def toy_settings(toy_model, toy_glue, tmp_path):
    """Settings with which the toy encoder learns any toy task."""
    places = {"model": toy_model, "data_dir": toy_glue, "save": tmp_path / "out", "device": "cpu"}
    return places | {
        "tasks": "rte",
        "lr": 1e-2,
        "batch_size": 8,
        "max_epochs": 4,
        "max_seq_length": 24,
        "seeds": 1,
    }


@pytest.fixture
def score(toy_settings):
    return lambda **overrides: evaluate(load_settings(**toy_settings | overrides))


@pytest.fixture
def done(monkeypatch):
    """The titles of the trials that are really done."""
    from glue_eval.finetuning.worker import Worker

    titles, do = [], Worker.do
    monkeypatch.setattr(
        Worker,
        "do",
        lambda self, trial, *rest: titles.append(trial.title) or do(self, trial, *rest),
    )
    return titles
