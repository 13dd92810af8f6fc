"""Reads the rows that a classifier is given, and joins them to those of its previous version."""

import hashlib
import heapq
import logging
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import regex
from more_itertools import interleave_longest

from backbones.kinds.classification import Classification
from data_utils.building.corpus_files import CorpusFiles
from data_utils.labelled.seen import leave_out_seen
from data_utils.labelled.splits import Split, TaskData, TaskFiles
from data_utils.labelled.splitting import deal, group_values, row_digest, row_groups
from data_utils.labelled.task import read_task
from data_utils.labelled.writing import is_formula
from data_utils.near_copies import copies_among
from data_utils.readers.cells import has_text
from data_utils.readers.columns import CHECK, LABEL, review_columns
from data_utils.readers.labels import fold_label
from data_utils.readers.table import NO_LABEL
from data_utils.support import files
from data_utils.support.console import PROGRESS
from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import Tokenizer
from glue_eval.config import GlueSettings, load_settings
from glue_eval.reading.own import search_paths, task_paths
from glue_eval.reading.training_rows import leave_out_training_rows
from pretrain.batching.corpora import check_paths
from pretrain.planning.settings import Settings
from pretrain.storage.classifier_rows import Role, StoredRow
from pretrain.text.documents import FRAME
from pretrain.verdict.classifier_record import ClassifierRecord
from pretrain.workflows.finetune import SHARED_SETTINGS

log = logging.getLogger(PROGRESS)

T = TypeVar("T")
MAX_CHARACTERS = 4000  # Of one text. A row of the longest length holds fewer.
# These bound the sample of unlabelled text before it is tokenised.
SHORT_TEXT_TOKENS, LONG_TOKEN_CHARACTERS, COUNTED_CHARACTERS = 8, 8, 1024
SHARES = {"train": 0.8, "held_out": 0.2}  # Of labels that come without a dev file.
ROLES: dict[str, Role] = {"train": "train", "dev": "held_out", "test": "test"}  # By file.


@dataclass
class GivenRows:
    """What one command was given: its labelled rows, and a sample of its unlabelled text."""

    labelled: list[StoredRow] = field(default_factory=list)  # Their roles are their files'.
    unlabelled: list[StoredRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    text_key: str = ""
    label_key: str = ""

    @property
    def digest(self) -> str:
        return files.digest([row[:3] for row in self.labelled + self.unlabelled])


def harness_settings(settings: Settings, **values: Any) -> GlueSettings:
    """Return the settings with which the harness reads, or fine-tunes on, the run's labels."""
    shared = {*SHARED_SETTINGS, "sheet", "delim"}
    values = settings.model_dump(include=shared, exclude_defaults=True) | values
    if settings.text_key and not settings.train_data:
        values.setdefault("text_keys", settings.text_key)
    values |= {"tasks": [], "extra_tasks": [Path(str(settings.labels))]}
    return load_settings(**values)


def read_labels(settings: Settings, run: ClassifierRecord | None = None) -> TaskFiles:
    """Read `labels`. A file that extends a `run` is read by the run's columns, if it has them."""
    if not Path(str(settings.labels)).expanduser().exists():
        raise UserError(f"labels: there is no file or folder '{settings.labels}'.")
    if settings.train_data:
        check_paths(settings)
    harness = harness_settings(settings)
    [name] = harness.extra_tasks
    options = harness.own_task(name)
    if search_paths(options):
        raise UserError("labels is a search task. Give it as --score-on, with search.yaml.")
    paths = task_paths(name, options, trains=True)
    if run:
        columns = {
            "text_keys": options.text_keys or [run.text_key],
            "label_key": options.label_key or run.label_key,
        }
        with suppress(UserError):
            return read_task(paths, options.model_copy(update=columns), allows_unseen_classes=True)
    return read_task(paths, options, allows_unseen_classes=True)


def read_given(task: TaskFiles | None, settings: Settings) -> GivenRows:
    """Collect a task's labelled rows, and sample its unlabelled ones and `train_data`."""
    given = GivenRows()
    own: Iterable[StoredRow] = ()
    if task:
        log.info("%s", task.summary)
        given = GivenRows(text_key=task.text_keys[0], label_key=task.label_keys[0])
        for role, split in task.splits.items():
            given.labelled += _rows_of(split, ROLES[role], task)
        own = _rows_of(task.unlabelled, "unlabelled", task) if task.unlabelled else ()
        # Those rows are not skipped here, but kept as unlabelled text.
        unlabelled = f"{task.splits['train'].files[0].name} {NO_LABEL}"
        given.notes = [note for note in task.notes if unlabelled not in note]
    given.unlabelled = sample_unlabelled(
        chain(own, _documents(settings)), settings.unlabelled_tokens
    )
    # The originals lie scattered among the rows of a large file, and would pin all their memory.
    return pickle.loads(pickle.dumps(given))


def _rows_of(split: Split, role: Role, task: TaskFiles) -> Iterator[StoredRow]:
    # A test file that hides its labels gives every row the same one.
    has_labels = len(set(split.labels)) > (1 if role == "test" else 0)
    for number, (text,) in enumerate(split.texts):
        label = task.classes[split.labels[number]] if task.classes and has_labels else None
        if text.startswith("'") and is_formula(text[1:]):  # As `review` writes it in a CSV file.
            text = text[1:]
        yield StoredRow(text, label, role, split.records[number])


def _documents(settings: Settings) -> Iterator[StoredRow]:
    """Yield the beginning of each document of `train_data`."""
    if not (settings.train_data and settings.unlabelled_tokens):
        return
    corpus = CorpusFiles(list(settings.train_data), settings, settings.cache_dir)
    text = ""
    for starts_document, paragraph in corpus.paragraphs("Sampling text", sys.maxsize):
        if starts_document:
            yield StoredRow(text, None, "unlabelled", {})
        text = (paragraph if starts_document else f"{text}\n{paragraph}")[:MAX_CHARACTERS]
    yield StoredRow(text, None, "unlabelled", {})


def sample_unlabelled(rows: Iterable[StoredRow], tokens: int) -> list[StoredRow]:
    """Return a sample of the rows that has at least that many tokens, in bounded memory.

    The distinct texts are ordered by their hash, so the order of the rows does not matter.
    """
    heap: list[tuple[int, str]] = []
    kept: dict[str, StoredRow] = {}
    for row in rows:
        if has_text(row.text) and row.text not in kept:
            key = hashlib.blake2b(row.text.encode(errors="replace"), digest_size=8).digest()
            heapq.heappush(heap, (int.from_bytes(key), row.text))
            kept[row.text] = row
        if len(heap) > tokens // SHORT_TEXT_TOKENS:
            del kept[heapq.heappop(heap)[1]]
    sample = [kept[text] for _, text in sorted(heap, reverse=True)]
    sizes = (min(len(row.text), COUNTED_CHARACTERS) for row in sample)
    return within_budget(sample, sizes, tokens * LONG_TOKEN_CHARACTERS)


def within_budget(rows: list[T], sizes: Iterable[int], budget: int) -> list[T]:
    """Return the first rows whose sizes fit the budget."""
    return rows[: sum(total <= budget for total in accumulate(sizes))]


def text_identity(row: StoredRow) -> str:
    """Return what two rows share if they are the same row, perhaps saved by another program."""
    return " ".join(row.text.casefold().split())


def join_labels(
    given: GivenRows, earlier: list[StoredRow], settings: Settings, start: Path
) -> list[StoredRow]:
    """Return a version's labelled rows, each with its role. A new label replaces an earlier one.

    An earlier row keeps its role, so a held-out row has never trained a model that it scores.
    """
    earlier = [row for row in earlier if row.role in SHARES]
    # A class may be typed otherwise than it was before.
    classes = {str(row.label) for row in earlier}
    spellings = {_class_identity(name): name for name in sorted(classes)}
    new = [
        row._replace(label=spellings.get(_class_identity(row.label), row.label))
        if row.label and row.label not in classes
        else row
        for row in given.labelled
    ]
    roles = {text_identity(row): row.role for row in earlier}
    rows = _updated(earlier, [row for row in new if row.role in SHARES])
    if len({row.label for row in rows}) < 2:
        raise UserError(f"every row of {settings.labels} has the same label. Training needs two.")

    has_dev = any(row.role == "held_out" for row in new)
    for row in rows:
        # The rows that `review` chose are the hardest ones, so they would bias the score.
        if has_dev or (earlier and review_reason(row) == LABEL):
            roles.setdefault(text_identity(row), row.role)
    rows = _with_roles(rows, roles, settings) + [row for row in new if row.role == "test"]

    data = as_task(rows, settings)
    unseen = replace(data, train=None, dev={})
    assert data.train
    leave_out_training_rows(data, start)
    leave_out_seen(unseen, [data.train, *data.dev.values()])
    leave_out_seen(replace(data, train=None, test={}), [data.train])
    given.notes += data.notes
    seen = {
        role: {split.texts[row][0] for split in sets.values() for row in split.left_out}
        for role, sets in (("held_out", data.dev), ("test", data.test))
    }
    return [
        row._replace(role="train") if row.text in seen.get(row.role, ()) else row
        for row in rows
        if not (row.role == "test" and row.text in seen["test"])
    ]


def _updated(earlier: list[StoredRow], new: list[StoredRow]) -> list[StoredRow]:
    """Return the earlier rows, with the new ones in place of those that have the same text."""
    by_text = {text_identity(row): row for row in earlier}
    stored = {(text_identity(row), row.label) for row in earlier}
    known = [row for row in new if text_identity(row) in by_text]
    unchanged = [row for row in known if (text_identity(row), row.label) in stored]
    # The user's main file mostly repeats its labels. It may lack the corrections made elsewhere.
    is_main_file = 2 * len(unchanged) > len(known) and not any(map(review_reason, known))

    rows, replaced = [], set()
    for row in new:
        text = text_identity(row)
        old = by_text.get(text)
        if old and is_main_file and row.label == old.outdated_label:
            continue
        # A label that was checked and left says nothing about other copies of its text.
        was_left = review_reason(row) == CHECK and (text, row.label) in stored
        was_left = was_left and row.label != row.cells[review_columns(row.cells)["suggestion"]]
        replaced.add((text, row.label if was_left else None))
        if old and not is_main_file:
            outdated = old.outdated_label or old.label
            row = row._replace(outdated_label=None if outdated == row.label else outdated)
        rows.append(row)
    kept = (
        row
        for row in earlier
        if replaced.isdisjoint((text_identity(row), label) for label in (None, row.label))
    )
    return [*kept, *rows]


def review_reason(row: StoredRow) -> str | None:
    """Return why `review` listed a row, if it has come back in such a sheet."""
    return row.cells.get(review_columns(row.cells).get("reason", ""))


def label_changes(rows: list[StoredRow], earlier: list[StoredRow]) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of the rows with a label that is new, and with one that is corrected."""
    before = {(text_identity(row), row.label) for row in earlier if row.role in SHARES}
    texts = {text for text, _ in before}
    changed = [
        number
        for number, row in enumerate(rows)
        if row.role in SHARES and (text_identity(row), row.label) not in before
    ]
    is_corrected = np.array([text_identity(rows[number]) in texts for number in changed], bool)
    return np.array(changed, int)[~is_corrected], np.array(changed, int)[is_corrected]


def _class_identity(name: str) -> str:
    return regex.sub(r"[\s_]+", " ", fold_label(name))


def _with_roles(
    rows: list[StoredRow], roles: dict[str, Role], settings: Settings
) -> list[StoredRow]:
    """Hold out a share of the rows that have no role yet. Copies and groups stay together."""
    groups = row_groups(as_split(rows, settings), settings.group_key)
    digests = [row_digest([text_identity(row)]) for row in rows]
    stored: dict[str, str] = {row_digest([text]): role for text, role in roles.items()}
    # If each class has only one row, some classes must be held out entirely.
    for strata in ([[row.label] for row in rows], [[None]] * len(rows)):
        dealt: list[Any] = deal(groups, strata, digests, stored, SHARES, seed=0)
        if set(dealt) == SHARES.keys():
            return [row._replace(role=role) for row, role in zip(rows, dealt, strict=True)]
    raise UserError(
        f"{settings.labels} has too few different rows to both train and score a model: "
        f"{len(rows):,} row(s) in {len(groups):,} group(s). Label more rows."
    )


def as_split(rows: list[StoredRow], settings: Settings) -> Split:
    """Return the rows' texts and cells, without their labels."""
    records = [row.cells for row in rows]
    return Split([Path(str(settings.labels))], [(row.text,) for row in rows], [], records=records)


def as_task(rows: list[StoredRow], settings: Settings) -> TaskData:
    """Return the labelled rows as a task, whose dev set is the held-out rows."""
    classes = sorted({row.label for row in rows if row.label})
    numbers = {name: number for number, name in enumerate(classes)}
    splits: dict[str, Split] = {}
    for name, role in ROLES.items():
        if own := [row for row in rows if row.role == role and row.label]:
            labels = [numbers[str(row.label)] for row in own]
            split = replace(as_split(own, settings), labels=labels)
            groups = group_values(split, settings.group_key) if settings.group_key else ()
            splits[name] = replace(split, groups=groups)
    return TaskData.of_user(
        Classification.new_task(Path(str(settings.labels)).stem, classes), splits
    )


def join_unlabelled(
    given: GivenRows,
    earlier: list[StoredRow],
    labelled: list[StoredRow],
    tokenizer: Tokenizer,
    settings: Settings,
) -> list[StoredRow]:
    """Return a version's unlabelled rows. New and earlier ones share the budget equally."""
    old = {row.text: row for row in earlier if row.role == "unlabelled"}
    new = [row for row in given.unlabelled if row.text not in old]
    rows = list(interleave_longest(new, old.values()))
    are_copies = copies_among([row.text for row in rows], [row.text for row in labelled])
    rows = [row for row, is_copy in zip(rows, are_copies, strict=True) if not is_copy]
    tokens = tokenizer.encode_batch([row.text[:MAX_CHARACTERS] for row in rows])
    sizes = (min(len(ids) + FRAME, int(settings.seq_length)) for ids, _ in tokens)
    return within_budget(rows, sizes, settings.unlabelled_tokens)
