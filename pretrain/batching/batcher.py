"""Builds a step's rows. A row depends on (seed, step, row) alone, so any process can build it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from data_utils.support.errors import UserError
from pretrain.planning.plan import Step
from pretrain.tasks.base import SentenceTask, Targets, Task
from pretrain.text.documents import Corpus, Segment
from pretrain.text.example import Example, Rows, Vocabulary
from pretrain.text.sampler import Sampler, TextSource

SMALLEST_EXAMPLE = 8  # A row with room for fewer tokens than this is full.
FILLER_TRIES = 12  # Failed attempts to fill the rest of a row before it is padded.
# A corpus is large enough for a task if this many random positions give this many examples.
TRIAL_PLACES = 1000
TRIAL_EXAMPLES = 5


@dataclass
class Batch:
    """The rows of one forward pass. The first four arrays are those of `Rows`."""

    rows: range  # Their indices within the step.
    ids: np.ndarray
    types: np.ndarray
    positions: np.ndarray
    owners: np.ndarray
    reads: np.ndarray  # The flat positions whose outputs any head needs.
    targets: dict[str, Targets]  # By task. Their `reads` are indices into the array above.

    @property
    def counts(self) -> dict[str, int]:
        """The number of targets of each loss: `task` for a task's own, `task.name` for others."""
        counts = {}
        for name, targets in self.targets.items():
            counts[name] = len(targets.labels)
            counts |= {f"{name}.{key}": int(count) for key, count in targets.counts.items()}
        return counts


@dataclass
class Batcher:
    corpora: Mapping[str, Corpus]  # By name.
    tasks: Mapping[str, Task]
    vocabulary: Vocabulary
    seed: int
    held_out: bool = False
    max_pass_tokens: int | None = None  # Limits micro-batches, as `micro_batch_size` does.

    def rows_per_unit(self, step: Step) -> int:
        """Return the number of rows that are built together and stay in one forward pass."""
        return max(self.tasks[name].rows_per_group for name in step.tasks)

    def micro_batches(self, step: Step, ranks: int) -> list[list[range]]:
        """Return, for each rank, the rows of each of its micro-batches."""
        unit = self.rows_per_unit(step)
        shares = []
        for rows in _divide(range(step.stage.batch_size), ranks, unit):
            most = step.stage.micro_batch_size or len(rows)
            if self.max_pass_tokens:
                most = min(most, self.max_pass_tokens // step.stage.style.seq_length)
            most = max(most // unit, 1) * unit
            shares.append(_divide(rows, -(-len(rows) // most), unit) if rows else [])
        return shares

    def batches(self, step: Step, rank: int, ranks: int) -> list[Batch]:
        return [self.batch(step, rows) for rows in self.micro_batches(step, ranks)[rank]]

    def batch(self, step: Step, rows: range) -> Batch:
        pad_id = self.vocabulary.tokenizer.pad_id
        packed = Rows.pack(self.examples(step, rows), step.stage.style.seq_length, pad_id)
        targets = {name: self.tasks[name].targets(packed) for name in step.trained}
        is_read = np.zeros(packed.ids.size, bool)
        is_read[0] = True  # The encoder needs at least one output position.
        for target in targets.values():
            is_read[target.reads] = True
            if target.pooled:
                example_starts = np.arange(packed.ids.size) - packed.positions.ravel()
                is_read |= np.isin(example_starts, target.reads)
        place_among_reads = np.cumsum(is_read) - 1
        for target in targets.values():
            target.reads = place_among_reads[target.reads]
        reads = np.flatnonzero(is_read)
        return Batch(
            rows, packed.ids, packed.types, packed.positions, packed.owners, reads, targets
        )

    def examples(self, step: Step, rows: range) -> list[list[Example]]:
        """Return the examples in each of these rows, labelled and altered by the step's tasks."""
        tasks = sorted(map(self.tasks.__getitem__, step.tasks), key=lambda t: (t.phase, t.name))
        built = []
        for first in rows[:: self.rows_per_unit(step)]:
            rng = np.random.default_rng([self.seed, step.number, first])
            for row in self._lay_out(step, first, rng):
                for earlier, example in pairwise(row):
                    example.offset = earlier.offset + len(earlier)
                for example in row:
                    for task in tasks:
                        task.apply(example, rng)
                built.append(row)
        return built

    def unmet_need(self, step: Step, corpus: Corpus) -> str | None:
        """Describe what the step's tasks need if the corpus has too little of it, else None."""
        layout = self._layout_task(step)
        if not layout:
            return None
        style = step.stage.style
        rng = np.random.default_rng(0)
        sampler = Sampler(corpus, self.vocabulary, rng, style, self.held_out)
        rooms = [style.seq_length] * self.rows_per_unit(step)
        sources = (TextSource(corpus.anywhere(rng), rooms, sampler) for _ in range(TRIAL_PLACES))
        groups = filter(None, (_views(layout, source) for source in sources))
        if len(list(islice(groups, TRIAL_EXAMPLES))) == TRIAL_EXAMPLES:
            return None
        tasks = [layout, *(self.tasks[name] for name in step.tasks)]
        neediest = max(tasks, key=lambda task: task.rows_per_group)
        return f"{neediest.name} needs {neediest.needs}"

    def _layout_task(self, step: Step) -> Task | None:
        """Return the task that builds the step's examples. A sentence task takes priority."""
        tasks = [self.tasks[name] for name in step.tasks if self.tasks[name].layout]
        return max(tasks, key=lambda task: isinstance(task, SentenceTask), default=None)

    def _lay_out(self, step: Step, first: int, rng: np.random.Generator) -> list[list[Example]]:
        """Return the examples of the group of rows that starts at `first`, before masking."""
        stage = step.stage
        number = (step.done_in_stage - 1) * stage.batch_size + first
        for name in step.tasks:
            if examples := self.tasks[name].planned_row(number, stage.style):
                return [examples]
        unit = self.rows_per_unit(step)
        # Any of the rows may pick the corpus, or one of two alternating corpora would be skipped.
        row = first + int(rng.random() * unit)
        key, position = step.locate(row)
        window = self.corpora[key].visit(position, stage.style.seq_length, self.seed)
        layout = self._layout_task(step)
        if not layout:
            return [[Example([segment], self.vocabulary, stage.style) for segment in window]]
        sampler = Sampler(self.corpora[key], self.vocabulary, rng, stage.style, self.held_out)
        return _fill(layout, window, sampler, unit, first // unit)


def _divide(rows: range, parts: int, unit: int) -> list[range]:
    """Split rows into `parts` nearly equal ranges, each a multiple of `unit` rows."""
    bounds = (rows.start + len(rows) // unit * part // parts * unit for part in range(parts + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _fill(
    layout: Task, window: list[Segment], sampler: Sampler, unit: int, unit_number: int
) -> list[list[Example]]:
    """Fill `unit` rows from the window's text and then, while there is room, from random text."""
    anchors = iter(sorted(window, key=len, reverse=True))
    rows: list[list[Example]] = [[] for _ in range(unit)]
    rooms = [sampler.style.seq_length] * unit
    groups = misses = 0
    while True:
        anchor = next(anchors, None) or sampler.corpus.anywhere(sampler.rng)
        views = _views(layout, TextSource(anchor, rooms, sampler))
        for number, example in enumerate(views):
            example.group = (unit_number, groups)
            example.view = number
            rows[number % unit].append(example)
            rooms[number % unit] -= len(example)
        if views:
            groups += 1
        elif groups:
            misses += 1
        is_full = min(rooms) < SMALLEST_EXAMPLE or groups == layout.groups_per_row
        if groups and (is_full or misses == FILLER_TRIES):
            return rows


def _views(layout: Task, source: TextSource) -> list[Example]:
    """Return the task's examples from this source, after checking that they fit their rows."""
    views = layout.views(source, source.sampler.rng)
    for row, room in enumerate(source.rooms):
        length = sum(map(len, views[row :: len(source.rooms)]))
        if length > room:
            raise UserError(
                f"{layout.name} arranged {length} tokens where {room} fit. "
                "Return no more than it gets."
            )
    return views
