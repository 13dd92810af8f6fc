"""Every task's labels, recomputed from the raw text with stock tokenizers, alone and in the
full sum.
"""

import json
import math
import re
from collections import Counter, defaultdict
from itertools import pairwise, permutations

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GroupKFold, cross_val_score
from transformers import AutoTokenizer

import kit
from kit import Rig
from pretrain.text.example import Rows

EVERYTHING_ELSE = "mlm+sbo+cap+wlen+tf+tf_idf+tdr+tgs+tc+sc"
TRIGRAMS = list(permutations(range(3)))
ORDERS = [order for n in (1, 2, 3) for order in permutations(range(n))]


class Truth:
    """The raw documents as a stock tokenizer sees them."""

    def __init__(self, documents, folder):
        self.stock, self.documents = AutoTokenizer.from_pretrained(folder), documents
        self.texts = [" ".join(sentences) for sentences in documents]
        encoded = self.stock(self.texts, add_special_tokens=False, return_offsets_mapping=True)
        self.ids, self.offsets = encoded["input_ids"], encoded["offset_mapping"]
        self.numbers = {tuple(ids): number for number, ids in enumerate(self.ids)}
        self.holding = Counter(token for ids in self.ids for token in set(ids))

    def number(self, segment):
        return self.numbers[tuple(segment.document.tokens.tolist())]

    def raw(self, document, at):
        return self.texts[document][slice(*self.offsets[document][at])].strip()

    def sentence(self, document, at):
        """The number of the sentence that a token is in."""
        return self.texts[document][: self.offsets[document][at][1] - 1].count(".")

    def span(self, segment):
        document = self.number(segment)
        return (
            document,
            self.sentence(document, segment.start),
            self.sentence(document, segment.stop - 1),
        )

    def relation(self, a, b):
        (doc_a, first_a, last_a), (doc_b, first_b, last_b) = self.span(a), self.span(b)
        if doc_a != doc_b:
            return "other"
        return (
            "follows"
            if first_b == last_a + 1
            else "precedes"
            if first_a == last_b + 1
            else "distant"
        )

    def meet(self, a, b):
        """Whether A ends a sentence and B begins one."""
        (doc_a, _, last), (doc_b, first, _) = self.span(a), self.span(b)
        ends = a.stop == len(self.ids[doc_a]) or self.sentence(doc_a, a.stop) > last
        return ends and (b.start == 0 or self.sentence(doc_b, b.start - 1) < first)

    def joined(self, a, b):
        """The relation across a junction."""
        assert self.meet(a, b)
        if self.number(a) != self.number(b):
            return "other"
        if a.stop == b.start:
            return "follows"
        assert a.stop < b.start or b.stop <= a.start
        return "later" if a.stop < b.start else "earlier"

    def token_labels(self, example, document, at):
        ids, token = self.ids[document], self.ids[document][at]
        counts = Counter(ids)
        weighted = {t: n * math.log(len(self.ids) / self.holding[t]) for t, n in counts.items()}
        shown = {
            i
            for s in example.segments
            if self.number(s) == document
            for i in range(s.start, s.stop)
        }
        return {
            "cap": int(self.raw(document, at)[:1].isupper()),
            "wlen": len(self.stock.convert_ids_to_tokens(token).removeprefix("##").lstrip("Ġ▁")),
            "tf": 10 * counts[token] / max(counts.values()),
            "tf_idf": 10 * weighted[token] / max(weighted.values()),
            "tdr": int(any(other == token and i not in shown for i, other in enumerate(ids))),
        }


@pytest.fixture(scope="module", params=["wordpiece", "bpe", "sentencepiece"])
def world(request, tiny, documents, tmp_path_factory):
    folder = kit.save_tokenizer(request.param, documents, tmp_path_factory.mktemp(request.param))
    values = tiny | {
        "tokenizer": folder,
        "seq_length": 96,
        "discourse_markers": kit.MARKERS,
        "always_mlm": False,
    }
    return values, Truth(documents, folder)


def undo_shuffle_and_masks(example):
    """The ids and columns as they were after corruption, restored through the `tgs` and
    `mlm` labels alone.
    """
    order = np.arange(len(example))
    for at in np.flatnonzero(~np.isnan(example.column("tgs"))):
        order[at + np.array(TRIGRAMS[int(example.column("tgs")[at])])] = range(at, at + 3)
    columns = defaultdict(
        lambda: np.full(len(example), np.nan), {k: v[order] for k, v in example.columns.items()}
    )
    return np.where(np.isnan(columns["masked"]), example.ids[order], columns["masked"]).astype(
        int
    ).tolist(), columns


def align(ids, damaged, clean):
    """For each token its place in the clean text, or None if invented.

    Fails unless undamaged tokens are in order.
    """

    def search(i, j):
        if i == len(ids) or j >= len(clean):
            return [] if (i, j) == (len(ids), len(clean)) else None
        if damaged[i] is None:  # a swapped neighbour
            options = [(j + 1, j)] if clean[j : j + 2] == ids[i : i + 2][::-1] else []
            moves = [(list(option), 2, 2) for option in options]
        elif damaged[i]:  # inserted, replaced, or in place of two
            moves = [([None], 1, used) for used in (1, 0, 2)]
        else:
            moves = [([j], 1, 1)] if ids[i] == clean[j] else []
        for found, taken, used in moves:
            if (rest := search(i + taken, j + used)) is not None:
                return found + rest
        return None

    places = search(0, 0)
    assert places is not None, (ids, damaged, clean)
    return places


def check_tokens(example, truth, tasks):
    ids, columns = undo_shuffle_and_masks(example)
    special = np.isin(ids, truth.stock.all_special_ids)
    assert all(np.isnan(columns[name][special]).all() for name in ("masked", "tgs", "tc", *tasks))
    if "sc" in example.columns:
        assert columns["sc"][0] == (columns["tc"] == 1).any()
    text = np.flatnonzero(~special)
    clean = [(truth.number(s), at) for s in example.segments for at in range(s.start, s.stop)]
    # A damaged token that kept its other labels was swapped; an invented one has none.
    damaged = [
        (True if np.isnan(columns[tasks[0]][i]) else None) if columns["tc"][i] == 1 else False
        for i in text
    ]
    places = align(
        [ids[i] for i in text], damaged, [truth.ids[document][at] for document, at in clean]
    )
    for i, place in zip(text, places, strict=True):
        if place is not None:
            expected = truth.token_labels(example, *clean[place])
            assert [columns[name][i] for name in tasks] == pytest.approx(
                [expected[name] for name in tasks], abs=1e-4
            )


@pytest.mark.parametrize("task", ["cap", "wlen", "tf", "tf_idf", "tdr"])
def test_token_labels(world, task):
    values, truth = world
    for example in Rig.of(**values, modes=task).examples(2):
        check_tokens(example, truth, [task])


@pytest.mark.parametrize("with_rest", [False, True])
@pytest.mark.parametrize("task", ["so", "nsp", "psp", "sd", "reorder", "discourse"])
def test_sentence_labels(world, task, with_rest):
    values, truth = world
    meanings = {
        "so": [{"follows"}, {"earlier"}],
        "nsp": [{"follows"}, {"other"}],
        "psp": [{"follows"}, {"earlier"}, {"other"}],
        "sd": [{"follows"}, {"earlier", "later"}, {"other"}],
    }
    examples = Rig.of(**values, modes=f"{task}+{EVERYTHING_ELSE}" if with_rest else task).examples(
        3 if with_rest else 12
    )
    for example in examples:
        label, segments = int(example.column(task)[0]), example.segments
        if task == "reorder":
            assert len(ORDERS[label]) == len(segments)
            for (a, b), (i, j) in zip(pairwise(segments), pairwise(ORDERS[label]), strict=True):
                assert truth.joined(a, b) == (
                    "follows" if j == i + 1 else "later" if j > i else "earlier"
                )
            assert (
                tuple(np.argsort(np.argsort([segment.start for segment in segments])))
                == ORDERS[label]
            )
        elif task == "discourse":
            document, number, _ = truth.span(segments[1])
            assert truth.relation(*segments) == "follows"
            assert truth.documents[document][number].startswith(f"{kit.MARKERS[label]}, ")
            assert re.match(r"d\d*( |$)", truth.stock.decode(segments[1].tokens.tolist()).strip())
        else:
            assert truth.joined(*segments) in meanings[task][label]
            if (
                task in ("so", "psp") and label == 1
            ):  # the two runs were adjacent: no more than their insides is gone
                assert truth.span(segments[0])[1] - truth.span(segments[1])[2] <= 10
        if with_rest:
            check_tokens(example, truth, ["cap", "wlen", "tf", "tf_idf", "tdr"])
        elif len(segments) == 2:  # framed as the stock tokenizer frames a pair
            frame = truth.stock("d1", "d1", return_special_tokens_mask=True)
            specials = [
                i
                for i, special in zip(frame["input_ids"], frame["special_tokens_mask"], strict=True)
                if special
            ]
            assert example.ids[~example.text].tolist() == specials
            assert example.ids[example.text].tolist() == [
                i for s in segments for i in s.tokens.tolist()
            ]
    assert len({int(example.column(task)[0]) for example in examples}) > 1


@pytest.mark.parametrize("modes", ["rg+fs", f"rg+fs+so+{EVERYTHING_ELSE}"])
def test_pairs_are_consecutive_and_their_heads_read_the_right_places(world, modes):
    values, truth = world
    rig = Rig.of(**values, modes=modes)
    rows = list(rig.rows(3))
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        segments = []
        for example in (first[0], second[0]):
            segments += example.segments[:: -1 if example.column("so")[0] == 1 else 1]
            if "so" in modes:
                assert (
                    truth.joined(*example.segments)
                    == ["follows", "earlier"][int(example.column("so")[0])]
                )
        if "so" in modes:
            assert len(set(map(truth.number, segments))) == 1 and all(
                a.stop <= b.start for a, b in pairwise(segments)
            )
        else:
            assert truth.relation(*segments) == "follows"
    packed = Rows.pack(rows, 96, truth.stock.pad_token_id)
    assert rig.plan.tasks["rg"].targets(packed).reads.tolist() == [
        [96 * r, 96 * (r + 1)] for r in range(0, 24, 2)
    ]
    fs = rig.plan.tasks["fs"].targets(packed)
    assert fs.labels[:, 0].tolist() == list(range(12))
    for row, (reads, is_token) in enumerate(
        zip(fs.reads.reshape(24, 96), fs.labels[:, 1:].reshape(24, 96), strict=True)
    ):
        example = rows[row][0]
        assert (
            reads[0] == 96 * row
            and packed.ids.ravel()[reads[is_token > 0]].tolist()
            == example.ids[example.text].tolist()
        )


def test_sbo_reads_the_nearest_unmasked_neighbours(world):
    values, truth = world
    rig = Rig.of(**values, modes="sbo", masking="span")
    packed = Rows.pack(list(rig.rows(2)), 96, truth.stock.pad_token_id)
    targets, original = rig.plan.tasks["sbo"].targets(packed), packed.column("masked").ravel()
    assert len(targets.labels) == np.count_nonzero(~np.isnan(original)) > 100
    for (left, right), (token, offset) in zip(targets.reads, targets.labels, strict=True):
        assert (
            np.isnan(original[[left, right]]).all()
            and not np.isnan(original[left + 1 : right]).any()
        )
        assert (
            original[left + 1 + offset] == token
            and packed.owners.flat[left] == packed.owners.flat[right]
        )


@pytest.mark.parametrize("masking", ["token", "word", "span", "knowledge"])
def test_masking_rates_and_units(world, masking):
    values, truth = world
    counts, runs = Counter(), []
    for example in Rig.of(**values, modes="mlm", masking=masking, mask_rate=0.2).examples(50):
        original, (segment,) = example.column("masked"), example.segments
        masked = ~np.isnan(original)
        assert not np.isin(original[masked], truth.stock.all_special_ids).any()
        counts["text"] += len(segment)
        for shown, token in zip(example.ids[masked], original[masked], strict=True):
            assert shown == truth.stock.mask_token_id or shown not in truth.stock.all_special_ids
            counts[
                "mask"
                if shown == truth.stock.mask_token_id
                else "kept"
                if shown == token
                else "random"
            ] += 1
        document = truth.number(segment)
        runs += map(len, re.findall("1+", "".join(map(str, masked.astype(int)))))
        for at in range(segment.start + 1, segment.stop) if masking != "token" else ():
            cut = truth.offsets[document][at - 1][1]
            if truth.texts[document][
                cut - 1 : cut + 1
            ].isalpha():  # the two tokens meet inside a word
                assert masked[at - segment.start] == masked[at - segment.start + 1]
    total = counts["mask"] + counts["kept"] + counts["random"]
    assert total / counts["text"] == pytest.approx(0.2, abs=0.01)
    assert [counts[fate] / total for fate in ("mask", "random", "kept")] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.035
    )
    assert masking != "span" or np.mean(runs) > 3


def test_knowledge_masks_names_mined_phrases_and_listed_phrases_whole(tmp_path):
    rng, words = np.random.default_rng(0), [f"w{number}" for number in range(40)]
    phrases = ["carbon dioxide", "w3 w4", "Ada King Byron"]
    lines = [
        " ".join([*rng.choice(words, 30), phrases[n % 3], *rng.choice(words, 30)])
        for n in range(300)
    ]
    lines = [
        line.replace("Ada King Byron", f"Ada W{n % 40} W{n % 37}") for n, line in enumerate(lines)
    ]
    (listed := tmp_path / "phrases.txt").write_text("w3 w4\n")
    values = {
        "train_data": kit.write_corpus(tmp_path / "a.txt", [[line] for line in lines]),
        "text_layout": "blocks",
        "data_format": "text",
    }
    values["tokenizer"] = kit.save_tokenizer("wordpiece", [lines], tmp_path / "tokenizer")
    rig = Rig.of(**values, masking="knowledge", phrase_file=str(listed))
    patterns = defaultdict(set)
    for example in rig.examples(10):
        pieces = [rig.data.tokenizer.piece(token) for token in example.segments[0].tokens]
        masked = ~np.isnan(example.column("masked")[1:-1])
        for at in range(len(pieces) - 2):
            size = 3 if pieces[at] == "ada" else 2
            patterns["ada" if size == 3 else " ".join(pieces[at : at + 2])].add(
                tuple(masked[at : at + size].tolist())
            )
    assert patterns["carbon dioxide"] == patterns["w3 w4"] == {(True, True), (False, False)}
    assert patterns["ada"] == {(True,) * 3, (False,) * 3}
    assert (True, False) in patterns["w1 w2"]


def test_max_preds_per_seq_caps_a_row(tiny):
    counts = [
        sum(np.count_nonzero(~e.free & e.text) for e in row)
        for row in Rig.of(**tiny, max_preds_per_seq=4).rows(9)
    ]
    assert max(counts) == 4 and min(counts) > 0


def test_corruption_and_shuffle_rates(tiny):
    examples = Rig.of(**tiny | {"seq_length": 128}, modes="tc,sc", always_mlm=False).examples(80)
    damaged = [
        example.column("tc")
        for example in examples
        if example.column("sc")[0] and len(example) > 30
    ]
    assert np.mean([example.column("sc")[0] for example in examples]) == pytest.approx(
        0.5, abs=0.05
    )
    assert np.nanmean(np.concatenate(damaged)) == pytest.approx(0.1, abs=0.01)
    examples = Rig.of(**tiny, modes="tgs", always_mlm=False).examples(150)
    labels = np.concatenate([example.column("tgs") for example in examples])
    eligible = sum(
        len(set(e.segments[0].tokens[i : i + 3])) == 3 for e in examples for i in range(len(e) - 4)
    )
    assert np.count_nonzero(~np.isnan(labels)) / eligible == pytest.approx(0.05, abs=0.003)
    shares = np.bincount(labels[~np.isnan(labels)].astype(int)) / np.count_nonzero(
        ~np.isnan(labels)
    )
    assert shares == pytest.approx([1 / 6] * 6, abs=0.03)


def side_effects(rig, task, steps):
    """For each example: its place in the row, and each segment's length and whether its
    ends are cut.
    """
    stop = rig.data.tokenizer.vocab()["."]
    features, labels, sources = [], [], []
    for row in rig.rows(steps):
        for place, example in enumerate(row):
            ends = np.flatnonzero(example.ids == rig.data.tokenizer.sep_id)
            opens = [
                s.start == 0 or s.document.tokens[s.start - 1] == stop for s in example.segments
            ]
            shape = np.stack(
                [np.diff(ends, prepend=0), example.ids[ends - 1] == stop, opens], 1
            ).ravel()
            features.append(
                [len(ends), place, len(row), *shape, shape[0] - shape[-3], *[0] * (9 - len(shape))]
            )
            labels.append(int(example.column(task)[0]))
            sources.append(example.segments[0].document.key % 2**32)
    return np.array(features), np.array(labels), sources


def guessable(features, labels, sources):
    """Scored on other documents than it is fitted on, so that recognising a passage is no help."""
    classifier = HistGradientBoostingClassifier(max_iter=12, learning_rate=0.2, random_state=0)
    return cross_val_score(classifier, features, labels, groups=sources, cv=GroupKFold(2)).mean()


@pytest.fixture(scope="module", params=["long documents", "short documents", "wikipedia"])
def any_text(request, text, tmp_path_factory):
    if request.param == "wikipedia":
        tokenizer = request.getfixturevalue("hub_model")(
            "google/bert_uncased_L-2_H-128_A-2", weights=False
        )
        return {
            "train_data": str(
                request.getfixturevalue("real_data") / "corpus/enwiki/AA/wiki_0[0-3]*"
            ),
            "tokenizer": str(tokenizer),
        }
    documents = (
        kit.telltale_documents(3000, (2, 8))
        if "short" in request.param
        else kit.telltale_documents(300, (20, 60))
    )
    folder = tmp_path_factory.mktemp("leaks")
    return text | {
        "train_data": kit.write_corpus(folder / "a.txt", documents),
        "tokenizer": kit.save_tokenizer("wordpiece", documents, folder / "tokenizer"),
    }


@pytest.mark.parametrize(
    "modes", ["so", "so+rg", "nsp", "psp", "sd", "sc", "sc+so", "reorder", "discourse"]
)
def test_classes_are_balanced_and_no_label_shows_in_lengths_ends_or_position(any_text, modes):
    task = modes.split("+")[0]
    rig = Rig.of(**any_text, modes=modes, always_mlm=False, discourse_markers=kit.MARKERS)
    features, labels, sources = side_effects(rig, task, 90)
    shares = np.bincount(labels) / len(labels)
    if task != "discourse":  # whose classes the data decides
        assert shares == pytest.approx([1 / len(shares)] * len(shares), abs=0.035)
    # The number of segments is a part of reorder's label, and is in plain sight.
    chance = sum(np.bincount(labels[features[:, 0] == n]).max() for n in set(features[:, 0])) / len(
        labels
    )
    assert guessable(features, labels, sources) < chance + 0.03


@pytest.mark.slow
@pytest.mark.parametrize("sentences", [(2, 6), (6, 14), (20, 60)])
@pytest.mark.parametrize("modes", ["so", "so+rg", "reorder"])
def test_no_order_shows_in_the_lengths_of_sentences_drawn_at_random(
    text, tmp_path, modes, sentences
):
    """A gathering rule can favour long sentences at one end of a run, and then the junction
    gives the order away.
    """
    rng, task = np.random.default_rng(0), modes.split("+")[0]
    documents = [
        [f"{'cat ' * int(rng.gamma(3, 6))}." for _ in range(rng.integers(*sentences))]
        for _ in range(120_000 // sum(sentences))
    ]
    values = text | {
        "train_data": kit.write_corpus(tmp_path / "a.txt", documents),
        "always_mlm": False,
    }
    features, labels, sources = [], [], []
    for example in Rig.of(**values, modes=modes).examples(250):
        row = []
        for s in example.segments:
            sizes = np.diff([s.start, *s.document.sentence_starts(s.start + 1, s.stop), s.stop])
            row += [len(s), len(sizes), sizes[0], sizes[-1], sizes.max()]
        features.append([len(row), *row, *[0] * (15 - len(row))])
        labels.append(int(example.column(task)[0]))
        sources.append(example.segments[0].document.key % 2**32)
    features, labels = np.array(features), np.array(labels)
    chance = sum(np.bincount(labels[features[:, 0] == n]).max() for n in set(features[:, 0])) / len(
        labels
    )
    assert guessable(features, labels, sources) < chance + 0.015


def test_the_leak_detector_finds_a_tail_that_was_cut_before_the_swap(tiny, monkeypatch):
    from pretrain.tasks.order import SentenceOrder, one_of
    from pretrain.text.documents import Segment

    def leaky(self, segments, sampler):
        a, b = segments
        return one_of(
            [[whole := Segment(a.document, b.start - len(a), b.start), b], [b, whole]], sampler
        )

    monkeypatch.setattr(SentenceOrder, "arrange", leaky)
    monkeypatch.setattr(SentenceOrder, "keeps_junction", False)
    assert guessable(*side_effects(Rig.of(**tiny, modes="so", always_mlm=False), "so", 60)) > 0.9


@pytest.mark.parametrize("labels", [["strong", "weak", "none"], [0.5, 1.5, 4.0]])
def test_labelled_rows_keep_their_labels_and_queries_stay_on_one_side(tiny, tmp_path, labels):
    rows = [
        {"query": f"d{n % 50}", "title": f"s{n % 3} cat", "label": labels[n % 3]}
        for n in range(150)
    ]
    (file := tmp_path / "clicks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rig = Rig.of(**tiny, modes="ir", ir_data=str(file), always_mlm=False)
    task, sides = rig.plan.tasks["ir"], []
    for rig.data.batcher.held_out in (False, True):
        sides.append(set())
        for example in rig.examples(10):
            query, title = (
                rig.data.tokenizer.decode(segment.tokens) for segment in example.segments
            )
            expected = labels[int(title[1])]
            assert task.show(example.column("ir")[0]) == (
                expected if task.classes else f"{expected:.2f}"
            )
            sides[-1].add(query)
    assert len(sides[0]) > 40 and sides[1] and not sides[0] & sides[1]


def test_the_examples_command_shows_every_task(tiny, tmp_path, command):
    config = kit.write_config(
        tmp_path / "a.yaml",
        **tiny,
        modes=kit.CORPUS_TASKS,
        alternating=True,
        discourse_markers=kit.MARKERS,
    )
    shown = json.loads(command("examples", "--config", config, "--json", "--count", 3)[1])
    assert sorted(shown) == sorted(kit.CORPUS_TASKS)
    assert all(any(example["labels"] for example in found) for found in shown.values())
    for example in shown["cap"]:
        for at, label in example["labels"].items():
            word = example["tokens"][int(at)].title()
            assert int(at) in example["altered"] or label == str(
                int(word in kit.NAMES + kit.MARKERS)
            )
    status, out, _ = command("examples", "--config", config, "--modes", "so")
    assert status == 0 and "<mask>*{" in out and re.search(r"<s>\{(in order|swapped)\}", out)
