"""Benchmark self-training of a sentence encoder from a few labels and unlabelled text.

    python benchmarks/few_labels_prototype.py --data DATA --dataset banking77 --samples published

DATA/intents/DATASET holds train.csv, train_5.csv and train_10.csv, with columns text and label.
A fixed part of train.csv is held out for scoring, and the rest is the unlabelled pool. No test
file is read. Each result is printed as a line of JSON.

The lower layers are frozen, so their outputs are computed once. In each round a teacher labels
the pool (logistic regression, label propagation, class balancing), and the top layer and a
cosine head train for one epoch on its most confident rows. The result is a standard encoder with
mean pooling, normalisation and a linear head.
"""

import argparse
import copy
import csv
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import FeatureUnion, make_union
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 64
DEV_ROWS_PER_CLASS = 20

FROZEN_LAYERS = 5
KEPT_SHARES = (0.5, 0.75, 1.0)  # Of each predicted class, in each round.
LABEL_REPEATS = 5
TOKEN_DROP = 0.15
BATCH_SIZE = 32
LEARNING_RATE = 1e-3
WARMUP_SHARE = 0.1
COSINE_SCALE = 15.0

FROZEN_WEIGHT = 0.7  # Of each fixed view in the teacher's features; the tuned vector has 1.
LSA_DIMENSIONS = 256
NEIGHBOURS = 6
NEIGHBOUR_WEIGHT = 0.8
LABEL_WEIGHT = 4.0
BALANCED_VARIANCE = 0.04  # Log class shares that vary less than this are taken to be equal.


@dataclass
class Split:
    """The pool begins with the class names, so row k is an example of class k."""

    classes: int
    pool: list[str]
    pool_labels: Tensor
    dev: list[str]
    dev_labels: Tensor
    published: dict[int, list[int]]

    def labelled_rows(self, shots: int, sample: str) -> Tensor:
        """Return the class names' rows, then the published sample or one drawn from a seed."""
        rows = list(range(self.classes))
        if sample == "published":
            return torch.tensor(rows + self.published[shots])
        rng = np.random.default_rng(int(sample))
        for label in range(self.classes):
            members = np.flatnonzero(self.pool_labels == label)[1:]
            rows.extend(rng.permutation(members)[:shots].tolist())
        return torch.tensor(rows)


def read_rows(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def load_split(folder: Path) -> Split:
    """Hold out at most a quarter of each class, avoiding the published samples."""
    rows = read_rows(folder / "train.csv")
    published = {shots: read_rows(folder / f"train_{shots}.csv") for shots in (5, 10)}
    reserved = {text for sample in published.values() for text, _ in sample}
    names = sorted({label for _, label in rows})
    rng = np.random.default_rng(0)
    held_out: set[int] = set()
    for name in names:
        members = [index for index, (_, label) in enumerate(rows) if label == name]
        free = [index for index in members if rows[index][0] not in reserved]
        held_out.update(rng.permutation(free)[: min(DEV_ROWS_PER_CLASS, len(members) // 4)])
    dev = [rows[index] for index in sorted(held_out)]
    pool = [(name.replace("_", " "), name) for name in names]
    pool += [row for index, row in enumerate(rows) if index not in held_out]
    position = {row: index for index, row in enumerate(pool)}
    return Split(
        classes=len(names),
        pool=[text for text, _ in pool],
        pool_labels=torch.tensor([names.index(label) for _, label in pool]),
        dev=[text for text, _ in dev],
        dev_labels=torch.tensor([names.index(label) for _, label in dev]),
        published={shots: [position[row] for row in part] for shots, part in published.items()},
    )


def length_batches(rows: list[Tensor]) -> list[list[int]]:
    """Group rows of similar length, breaking ties at random."""
    order = sorted(torch.randperm(len(rows)).tolist(), key=lambda index: len(rows[index]))
    return [order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE)]


def run_layers(layers: nn.ModuleList, rows: list[Tensor]) -> list[Tensor]:
    """Pass one batch of token states through the layers."""
    hidden = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    padding = torch.arange(hidden.shape[1]) >= lengths[:, None]
    mask = torch.where(padding, -math.inf, 0.0)[:, None, None]
    for layer in layers:
        hidden = layer(hidden, mask)
    return [states[: len(row)] for states, row in zip(hidden, rows, strict=True)]


def mean_pool(rows: list[Tensor]) -> Tensor:
    return normalize(torch.stack([row.mean(0) for row in rows]))


@torch.no_grad()
def infer(layers: nn.ModuleList, rows: list[Tensor]) -> list[Tensor]:
    outputs: dict[int, Tensor] = {}
    for batch in length_batches(rows):
        states = run_layers(layers, [rows[index] for index in batch])
        outputs.update(zip(batch, states, strict=True))
    return [outputs[index] for index in range(len(rows))]


@torch.no_grad()
def lower_states(model: nn.Module, texts: list[str]) -> list[Tensor]:
    """Return each text's token states after the frozen layers."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    token_ids = tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    embedded = [model.embeddings(torch.tensor([row]))[0] for row in token_ids]
    return infer(model.encoder.layer[:FROZEN_LAYERS], embedded)


def centre(vectors: Tensor) -> Tensor:
    return normalize(vectors - vectors.mean(0))


def tfidf_vectorizer() -> FeatureUnion:
    options = {"sublinear_tf": True, "dtype": np.float32}
    words = TfidfVectorizer(ngram_range=(1, 2), **options)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), min_df=2, **options)
    return make_union(words, characters)


def fixed_views(pool: list[Tensor], vectors: Tensor, tfidf: sparse.csr_array) -> Tensor:
    """Join the initial vector, the last frozen layer's mean and a latent semantic analysis."""
    svd = TruncatedSVD(LSA_DIMENSIONS, n_iter=2, random_state=0)
    lexical = normalize(torch.from_numpy(svd.fit_transform(tfidf)))
    return torch.cat([centre(view) for view in (vectors, mean_pool(pool), lexical)], dim=1)


def neighbour_graph(features: Tensor) -> sparse.csr_array:
    """Return the symmetrically normalised adjacency matrix of the nearest neighbours."""
    nearest = [(block @ features.T).topk(NEIGHBOURS + 1) for block in features.split(1024)]
    weights = torch.cat([block.values[:, 1:] for block in nearest]).clamp(min=1e-3) ** 3
    targets = torch.cat([block.indices[:, 1:] for block in nearest])
    sources = np.arange(len(features)).repeat(NEIGHBOURS)
    edges = (weights.flatten().numpy(), (sources, targets.flatten().numpy()))
    graph = sparse.csr_array(edges, shape=(len(features), len(features)))
    graph = graph + graph.T
    scale = sparse.diags_array(graph.sum(axis=1) ** -0.5)
    return (scale @ graph @ scale).tocsr()


def propagate(graph: sparse.csr_array, beliefs: Tensor, labelled: Tensor, known: Tensor) -> Tensor:
    source = beliefs.index_copy(0, labelled, LABEL_WEIGHT * known).numpy()
    smoothed = source
    for _ in range(12):
        smoothed = NEIGHBOUR_WEIGHT * (graph @ smoothed) + (1 - NEIGHBOUR_WEIGHT) * source
    return normalize(torch.from_numpy(smoothed), p=1)


def balance(beliefs: Tensor, strength: float) -> Tensor:
    """Move class shares towards equality by unbalanced Sinkhorn: 0 is not at all, 1 is fully."""
    rows, classes = beliefs.shape
    scale = torch.ones(classes)
    for _ in range(15):
        mass = beliefs.T @ (1 / (beliefs @ scale))
        scale = (rows / classes / mass) ** strength
    return normalize(beliefs * scale, p=1)


def pseudo_labels(vectors: Tensor, frozen: Tensor, labelled: Tensor, labels: Tensor) -> Tensor:
    """Return a distribution over the classes for each row of the pool."""
    features = normalize(torch.cat([centre(vectors), FROZEN_WEIGHT * frozen], dim=1))
    known = one_hot(labels).float()
    linear = LogisticRegression(C=10, class_weight="balanced")
    linear.fit(features[labelled].numpy(), labels.numpy())
    beliefs = torch.from_numpy(linear.predict_proba(features.numpy())).float()
    beliefs = normalize(beliefs**2, p=1)
    graph = neighbour_graph(features)
    shares = propagate(graph, beliefs, labelled, known).mean(0)
    strength = BALANCED_VARIANCE / max(BALANCED_VARIANCE, float(shares.log().var()))
    beliefs = propagate(graph, balance(beliefs, strength), labelled, known)
    return balance(beliefs, strength).index_copy(0, labelled, known)


def most_confident(beliefs: Tensor, share: float) -> Tensor:
    confidence, predicted = beliefs.max(1)
    order = confidence.argsort(descending=True)
    groups = [order[predicted[order] == label] for label in range(beliefs.shape[1])]
    return torch.cat([group[: math.ceil(share * len(group))] for group in groups])


def drop_tokens(states: Tensor) -> Tensor:
    """Remove tokens at random, except for the first and the last."""
    keep = torch.rand(len(states)) > TOKEN_DROP
    keep[0] = keep[-1] = True
    return states[keep]


def train_epoch(layers: nn.ModuleList, head: Tensor, rows: list[Tensor], targets: Tensor) -> None:
    rows = [drop_tokens(row) for row in rows]
    batches = length_batches(rows)
    steps = len(batches)
    optimizer = torch.optim.AdamW([*layers.parameters(), head], lr=LEARNING_RATE, fused=True)

    def rate_factor(step: int) -> float:
        return min((step + 1) / (WARMUP_SHARE * steps), (1 - step / steps) / (1 - WARMUP_SHARE))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    for number in torch.randperm(steps).tolist():
        batch = batches[number]
        vectors = mean_pool(run_layers(layers, [rows[index] for index in batch]))
        cross_entropy(COSINE_SCALE * vectors @ normalize(head).T, targets[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def self_train(
    layers: nn.ModuleList,
    pool: list[Tensor],
    vectors: Tensor,
    frozen: Tensor,
    labelled: Tensor,
    labels: Tensor,
) -> Tensor:
    """Train the layers in place, given their initial vectors, and return the head's weights."""
    head = nn.Parameter(normalize(one_hot(labels).float().T @ vectors[labelled]))
    for number, share in enumerate(KEPT_SHARES):
        if number:
            vectors = mean_pool(infer(layers, pool))
        beliefs = pseudo_labels(vectors, frozen, labelled, labels)
        chosen = torch.cat([most_confident(beliefs, share), labelled.repeat(LABEL_REPEATS)])
        targets = normalize(beliefs[chosen] ** 2, p=1)
        train_epoch(layers, head, [pool[index] for index in chosen.tolist()], targets)
    return normalize(head.detach())


def accuracy(predicted: np.ndarray, labels: Tensor) -> float:
    return round(100 * float((predicted == labels.numpy()).mean()), 1)


def frozen_baseline(split: Split, pool: Tensor, dev: Tensor, labelled: Tensor) -> float:
    mean = pool.mean(0)
    linear = LogisticRegression(C=10, class_weight="balanced")
    linear.fit(normalize(pool[labelled] - mean).numpy(), split.pool_labels[labelled].numpy())
    return accuracy(linear.predict(normalize(dev - mean).numpy()), split.dev_labels)


def tfidf_baseline(
    split: Split, pool: sparse.csr_array, dev: sparse.csr_array, labelled: Tensor
) -> float:
    train = pool[labelled.numpy()]
    seen = np.unique(train.indices)
    linear = LogisticRegression(C=10, class_weight="balanced")
    linear.fit(train[:, seen], split.pool_labels[labelled].numpy())
    return accuracy(linear.predict(dev[:, seen]), split.dev_labels)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds intents/")
    parser.add_argument("--dataset", choices=["banking77", "clinc150"], default="banking77")
    parser.add_argument("--shots", type=int, nargs="+", choices=[5, 10], default=[5])
    parser.add_argument("--samples", nargs="+", default=["1"], help="seeds, or 'published'")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    split = load_split(arguments.data / "intents" / arguments.dataset)
    torch.manual_seed(0)
    started = time.process_time()
    model = AutoModel.from_pretrained(MODEL).eval()  # Dropped tokens are the only noise.
    upper = model.encoder.layer[FROZEN_LAYERS:]
    pool = lower_states(model, split.pool)
    vectors = mean_pool(infer(upper, pool))
    vectorizer = tfidf_vectorizer()
    tfidf = vectorizer.fit_transform(split.pool)
    frozen = fixed_views(pool, vectors, tfidf)
    encoding_seconds = time.process_time() - started
    dev = lower_states(model, split.dev)
    dev_vectors = mean_pool(infer(upper, dev))
    for shots in arguments.shots:
        for sample in arguments.samples:
            torch.manual_seed(0)
            labelled = split.labelled_rows(shots, sample)
            layers = copy.deepcopy(upper)
            started = time.process_time()
            head = self_train(layers, pool, vectors, frozen, labelled, split.pool_labels[labelled])
            seconds = encoding_seconds + time.process_time() - started
            scores = mean_pool(infer(layers, dev)) @ head.T
            result = {
                "dataset": arguments.dataset,
                "shots": shots,
                "sample": sample,
                "tfidf": tfidf_baseline(split, tfidf, vectorizer.transform(split.dev), labelled),
                "frozen": frozen_baseline(split, vectors, dev_vectors, labelled),
                "self_trained": accuracy(scores.argmax(1).numpy(), split.dev_labels),
                "cpu_seconds": round(seconds),
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
