"""Students of each kind of teacher, checked with stock transformers and sentence-transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import kit
import pretrain
from backbones.backbone import Packed
from backbones.cutting import cut_model
from backbones.families import FAMILIES
from data_utils.tokenizing import trimming
from data_utils.tokenizing.tokenizer import load_tokenizer
from kit import STEP
from pretrain.training.distributed import World

HEADS = {"classifier": "SequenceClassification", "tagger": "TokenClassification"}
LABELS = {"classifier": ["a", "b", "c"], "tagger": ["O", "B-X", "I-X"]}


@pytest.fixture(scope="module")
def make_teacher(text, tmp_path_factory):
    """A function that saves a random model of three layers."""

    def make(kind, family="bert", width=32, tokenizer=text["tokenizer"], **options):
        folder = tmp_path_factory.mktemp(kind)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
        sizes = {"hidden_size": width, "num_hidden_layers": 3, "num_attention_heads": 2}
        sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = width
        ids = {f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")}
        if kind in LABELS:
            options = {"id2label": dict(enumerate(LABELS[kind]))} | options
        config = transformers.AutoConfig.for_model(
            family, vocab_size=len(tokenizer), initializer_range=0.15, **sizes | ids | options
        )
        torch.manual_seed(0)
        auto_class = getattr(transformers, f"AutoModelFor{HEADS.get(kind, 'MaskedLM')}")
        auto_class.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if kind == "embedder":
            paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
            modules = [
                {
                    "idx": n,
                    "name": str(n),
                    "path": path,
                    "type": f"sentence_transformers.models.{k}",
                }
                for n, (k, path) in enumerate(paths.items())
            ]
            (folder / "1_Pooling").mkdir()
            pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
            kit.write_config(folder / "1_Pooling/config.json", **pooling)
            (folder / "modules.json").write_text(json.dumps(modules), encoding="utf-8")
        return str(folder)

    return make


@pytest.fixture
def values(text):
    shape = {key: kit.TINY[key] for key in ("batch_size", "seq_length", "eval_rows", "split")}
    corpus = {key: text[key] for key in ("train_data", "presplit_sentences")}
    return shape | corpus | {"config": "smaller.yaml", "lr": 3e-3, "train_tokens": 25 * STEP}


@pytest.fixture(autouse=True)
def without_the_verdict(monkeypatch):
    """tests/pretrain/test_smaller.py is about the verdict."""
    monkeypatch.setattr("pretrain.workflows.students.StudentScoring.run", lambda *_: None)
    monkeypatch.setattr("pretrain.verdict.report.write_report", lambda *_: None)


def stock_outputs(kind, folder, documents):
    """What stock transformers makes of some sentences: logits, or mean hidden states."""
    texts = [" ".join(sentences[:2]) for sentences in documents[:16]]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    ids, mask = (torch.tensor(inputs[key]) for key in ("input_ids", "attention_mask"))
    auto_class = getattr(transformers, f"AutoModelFor{HEADS.get(kind, 'MaskedLM')}")
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] or kind == "embedder"
    with torch.no_grad():
        outputs = model(ids, mask, output_hidden_states=True)
    if kind == "embedder":
        return torch.nn.functional.normalize((outputs.hidden_states[-1] * mask[..., None]).sum(1))
    logits = outputs.logits if kind == "classifier" else outputs.logits[mask.bool()]
    return logits.log_softmax(-1)


@pytest.mark.parametrize("kind", ["masked", "embedder", "classifier", "tagger"])
def test_a_student_comes_closer_to_its_teacher(make_teacher, values, documents, tmp_path, kind):
    teacher = make_teacher(kind)
    run = kit.train(tmp_path, **values, teacher=teacher, keep_layers=2)
    folders = [teacher, cut_model(Path(teacher), 2, None), run / "model"]
    wanted, cut, student = (stock_outputs(kind, folder, documents) for folder in folders)
    assert (student - wanted).square().mean() < 0.7 * (cut - wanted).square().mean()

    config = transformers.AutoConfig.from_pretrained(run / "model")
    assert (config.num_hidden_layers, config.hidden_dropout_prob) == (2, 0.1)
    assert kind not in LABELS or list(config.id2label.values()) == LABELS[kind]
    card = (run / "model/README.md").read_text(encoding="utf-8")
    assert ("-classification" in card) == (kind in LABELS)


@pytest.mark.parametrize(
    "family",
    [one if one == "modernbert" else pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES],
)
def test_an_uncut_student_is_its_teacher_and_a_cut_one_loads(
    make_teacher, values, documents, tmp_path, family
):
    options = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    teacher = make_teacher("classifier", family, **options)
    run = kit.train(tmp_path, **values | {"train_tokens": STEP, "lr": 1e-9}, teacher=teacher)
    assert kit.metrics(run, "valid")[0]["loss"]["distil"] == pytest.approx(0, abs=1e-5)
    wanted = stock_outputs("classifier", teacher, documents)
    torch.testing.assert_close(stock_outputs("classifier", run / "model", documents), wanted)
    cut = cut_model(Path(teacher), 2, None)
    assert not stock_outputs("classifier", cut, documents).allclose(wanted)


def test_the_teacher_reads_a_row_once_and_a_resume_is_exact(
    make_teacher, values, documents, tmp_path, monkeypatch
):
    taught = []
    forward = Packed.forward

    def counting(self, ids, *others, **options):
        taught.append(len(ids) * (self.model.config.num_hidden_layers == 3))
        return forward(self, ids, *others, **options)

    monkeypatch.setattr(Packed, "forward", counting)
    corpus = kit.write_corpus(tmp_path / "few.txt", documents[:6])
    values |= {"teacher": make_teacher("embedder"), "keep_layers": 1, "train_data": corpus}
    values |= {"train_tokens": None, "passes": 4, "split": "1", "save_iters": 6}
    whole = kit.train(tmp_path / "whole", **values, keep_checkpoints=9)
    steps = kit.metrics(whole)[-1]["step"]
    assert 0 < sum(taught) <= (steps / 4 + 1) * values["batch_size"]

    branch = kit.train(tmp_path / "branch", **values, load=str(kit.checkpoints(whole)[0]))
    torch.testing.assert_close(kit.tensors(branch), kit.tensors(whole), atol=0, rtol=0)


def test_a_resume_knows_its_teacher_by_the_weights(make_teacher, values, tmp_path):
    teacher = make_teacher("classifier")
    values |= {"keep_layers": 1, "train_tokens": 2 * STEP, "init": make_teacher("masked")}
    with pytest.raises(pretrain.Stopped):
        kit.train(tmp_path / "run", **values, teacher=teacher, time_limit=1e-9)
    with pytest.raises(pretrain.UserError, match="teacher"):
        kit.train(tmp_path / "run", **values, teacher=make_teacher("tagger"))
    moved = shutil.move(teacher, tmp_path / "moved")
    assert kit.metrics(kit.train(tmp_path / "run", **values, teacher=moved))[-1]["step"] == 2


@pytest.mark.parametrize(
    "kind",
    ["embedder", *(pytest.param(one, marks=pytest.mark.slow) for one in ("masked", "classifier"))],
)
def test_a_narrower_student_gives_outputs_like_the_teachers(
    make_teacher, values, documents, tmp_path, kind
):
    teacher = make_teacher(kind)
    run = kit.train(tmp_path, **values, teacher=teacher, init=make_teacher("masked", width=16))
    first, *_, last = kit.metrics(run, "valid")
    assert last["loss"]["distil"] < 0.8 * first["loss"]["distil"]
    if kind != "embedder":
        ours, theirs = (stock_outputs(kind, one, documents) for one in (run / "model", teacher))
        assert ours.shape == theirs.shape
        return
    library = pytest.importorskip("sentence_transformers")
    texts = [" ".join(sentences[:2]) for sentences in documents[:16]]
    vectors = library.SentenceTransformer(str(run / "model"), device="cpu").encode(texts)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (vectors * stock_outputs(kind, teacher, documents).numpy()).sum(1).mean() > 0.6


def test_dropping_unused_tokens_changes_no_answer_on_the_corpus(
    make_teacher, values, documents, tmp_path
):
    few = documents[:4]
    tokenizer = kit.save_tokenizer("bpe", documents, tmp_path / "tokenizer")
    values |= {"train_data": kit.write_corpus(tmp_path / "few.txt", few), "train_tokens": STEP}
    values |= {"teacher": make_teacher("classifier", tokenizer=tokenizer), "keep_layers": 1}
    whole = kit.train(tmp_path / "whole", **values) / "model"
    trimmed = kit.train(tmp_path / "trimmed", **values, distil_drop_unused_tokens=True) / "model"
    torch.testing.assert_close(*(stock_outputs("classifier", one, few) for one in (trimmed, whole)))
    sizes = [(one / "model.safetensors").stat().st_size for one in (trimmed, whole)]
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("kind", ["masked", "classifier"])
def test_dropping_tokens_spares_other_tensors_of_the_vocabularys_size(
    make_teacher, values, documents, tmp_path, kind
):
    few = documents[:4]
    tokenizer = kit.save_tokenizer("bpe", documents, tmp_path / "tokenizer")
    size = len(transformers.AutoTokenizer.from_pretrained(tokenizer))
    sizes = {"intermediate_size": size, "max_position_embeddings": size}
    values |= {"train_data": kit.write_corpus(tmp_path / "few.txt", few), "train_tokens": STEP}
    values |= {"teacher": make_teacher(kind, tokenizer=tokenizer, **sizes), "lr": 1e-9}
    student = kit.train(tmp_path / "run", **values, distil_drop_unused_tokens=True) / "model"
    assert transformers.AutoConfig.from_pretrained(student).vocab_size < size
    ours, theirs = (stock_outputs(kind, folder, few) for folder in (student, values["teacher"]))
    if kind == "masked":
        names = transformers.AutoTokenizer.from_pretrained(student).get_vocab()
        ids = transformers.AutoTokenizer.from_pretrained(tokenizer).get_vocab()
        theirs = theirs[:, [ids[name] for name in sorted(names, key=names.get)]].log_softmax(1)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_student_carries_the_digests_of_its_teachers_rows(make_teacher, values, tmp_path):
    teacher = Path(make_teacher("classifier"))
    record = {"format_version": 1, "salt": "0", "rows": {"train": ["0123456789ab"], "dev": []}}
    (teacher / "training_rows.json").write_text(json.dumps(record), encoding="utf-8")
    values |= {"teacher": str(teacher), "init": make_teacher("masked"), "train_tokens": STEP}
    student = kit.train(tmp_path, **values) / "model"
    assert json.loads((student / "training_rows.json").read_bytes()) == record


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow)
        for name in (
            "google-bert/bert-base-uncased",
            "FacebookAI/roberta-base",
            "albert/albert-base-v2",
        )
    ],
)
def test_a_trimmed_tokenizer_keeps_the_corpus_and_spells_the_rest(hub_model, tmp_path, name):
    folder = hub_model(name, weights=False)
    corpus, other = "Unaffable wings stall at 17 degrees.", "Zebras juggle quizzical kumquats!"
    old = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = load_tokenizer(folder)
    ids = trimming.needed_ids(tokenizer, old(corpus).input_ids)
    trimming.write_trimmed(tokenizer, ids, tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    new = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(new) == len(ids) < len(old) / 8
    assert [ids[id_] for id_ in new(corpus, corpus).input_ids] == old(corpus, corpus).input_ids
    assert new.decode(new(other).input_ids) == old.decode(old(other).input_ids)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"keep_layers": 4}, "3 layers"), ({"teacher": None, "keep_layers": 1}, "teacher")],
)
def test_mistakes_are_refused(make_teacher, values, tmp_path, changes, cause):
    with pytest.raises(pretrain.UserError, match=cause):
        kit.train(tmp_path, **values | {"teacher": make_teacher("masked")} | changes)


@pytest.mark.parametrize("kind", ["masked", "embedder", "classifier", "tagger"])
def test_a_step_on_a_gpu_never_waits(h100, make_teacher, values, kind):
    rig = kit.Rig.of(**values, teacher=make_teacher(kind), keep_layers=1, num_workers=0)
    engine = rig.engine()
    engine.train(*rig.work(0))
    h100.waits.clear()
    results = [engine.train(*rig.work(step)) for step in (0, 1)]  # The first is remembered.
    assert not h100.waits
    assert all(0 < result.losses["distil"] < np.inf for result in results)


@pytest.mark.parametrize("kind", ["masked", "embedder", "classifier", "tagger"])
def test_a_gpu_follows_the_cpu(any_gpu, make_teacher, values, kind):
    values |= {"teacher": make_teacher(kind), "keep_layers": 1, "num_workers": 0}

    def first_loss(device):
        rig = kit.Rig.of(**values, device=device)
        return rig.engine(World(rig.settings)).train(*rig.work(0)).losses["distil"]

    assert first_loss("cuda") == pytest.approx(first_loss("cpu"), rel=0.05)
