"""Builds a step's rows. A row is a pure function of (seed, step, row number), so any process can build any of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from data_utils.support.errors import UserError
from pretrain.planning.plan import Source, Step
from pretrain.tasks.base import Layout, SentenceTask, Targets, Task
from pretrain.text.documents import Corpus, Segment
from pretrain.text.example import Example, RowFormat, Rows, Vocabulary
from pretrain.text.sampler import Sampler

SMALLEST_EXAMPLE = 8  # tokens; a row with less room than this is full
FILLER_TRIES = 12  # fruitless looks for an example to fill the rest of a row


@dataclass
class Batch:
    """The rows of one forward pass. The arrays are those of `Rows`."""

    rows: range  # within the step
    ids: np.ndarray
    types: np.ndarray
    positions: np.ndarray
    owners: np.ndarray
    reads: np.ndarray  # the flat positions that any head reads
    targets: dict[str, Targets]  # their `reads` index ours

    @property
    def counts(self) -> dict[str, int]:
        """The targets of each loss: a task's own under its name, and its further ones as `task.name`."""
        counts = {}
        for name, targets in self.targets.items():
            counts[name] = len(targets.labels)
            counts |= {f"{name}.{key}": int(count) for key, count in targets.counts.items()}
        return counts


@dataclass
class Batcher:
    corpora: Mapping[Source, Corpus]
    tasks: Mapping[str, Task]
    vocabulary: Vocabulary
    seed: int
    held_out: bool = False
    max_pass_tokens: int | None = None  # A limit on micro-batches, besides the stage's own.

    def rows_per_unit(self, step: Step) -> int:
        """Rows that are built together and stay in one forward pass."""
        return 2 if any(self.tasks[name].paired for name in step.tasks) else 1

    def micro_batches(self, step: Step, ranks: int) -> list[list[range]]:
        """For each rank, the rows of its micro-batches."""
        unit, stage = self.rows_per_unit(step), step.stage
        shares = []
        for rows in _divide(range(stage.batch_size), ranks, unit):
            most = stage.micro_batch_size or len(rows)
            if self.max_pass_tokens:
                most = min(most, self.max_pass_tokens // stage.style.seq_length)
            most = max(most // unit, 1) * unit
            shares.append(_divide(rows, -(-len(rows) // most), unit) if rows else [])
        return shares

    def batches(self, step: Step, rank: int, ranks: int) -> list[Batch]:
        return [self.batch(step, rows) for rows in self.micro_batches(step, ranks)[rank]]

    def batch(self, step: Step, rows: range) -> Batch:
        packed = Rows.pack(
            self.examples(step, rows), step.stage.style.seq_length, self.vocabulary.tokenizer.pad_id
        )
        packed.first = rows.start
        targets = {name: self.tasks[name].targets(packed) for name in step.trained}
        read = np.zeros(packed.ids.size, bool)
        read[0] = True  # the encoder cannot run on no positions at all
        for target in targets.values():
            read[target.reads] = True
        place = np.cumsum(read) - 1
        for target in targets.values():
            target.reads = place[target.reads]
        return Batch(
            rows,
            packed.ids,
            packed.types,
            packed.positions,
            packed.owners,
            read.nonzero()[0],
            targets,
        )

    def examples(self, step: Step, rows: range) -> list[list[Example]]:
        """The examples in each of these rows, labelled and altered by the step's tasks."""
        stage, unit = step.stage, self.rows_per_unit(step)
        tasks = sorted(
            (self.tasks[name] for name in step.tasks), key=lambda task: (task.phase, task.name)
        )
        layout = next((task for task in tasks if isinstance(task, SentenceTask)), None)
        built = []
        for row in rows[::unit]:
            rng = np.random.default_rng([self.seed, step.number, row])
            row += int(
                rng.random() * unit
            )  # either row of a pair, or one of two alternating corpora would starve
            source, position = stage.mix.place(
                (step.number - stage.first_step) * stage.batch_size + row
            )
            corpus = self.corpora[source]
            window = corpus.visit(position, stage.style.seq_length, self.seed)
            if layout or unit > 1:
                sampler = Sampler(
                    corpus, self.vocabulary, rng, stage.style.seq_length, self.held_out
                )
                laid_out = _fill(layout, unit, window, sampler, stage.style)
            else:
                laid_out = [
                    [Example([segment], self.vocabulary, stage.style) for segment in window]
                ]
            for examples in laid_out:
                for earlier, example in pairwise(examples):
                    example.offset = earlier.offset + len(earlier)
                for example in examples:
                    for task in tasks:
                        task.apply(example, rng)
            built += laid_out
        return built

    def unmet_need(
        self, step: Step, corpus: Corpus, tries: int = 1000, enough: int = 5
    ) -> str | None:
        """What this step's layout needs, if the corpus has too little of it for a search to end soon."""
        layout = next(
            (task for name in step.tasks if isinstance(task := self.tasks[name], SentenceTask)),
            None,
        )
        unit, style = self.rows_per_unit(step), step.stage.style
        if not layout and unit == 1:
            return None
        sampler = Sampler(
            corpus, self.vocabulary, np.random.default_rng(0), style.seq_length, self.held_out
        )
        found = 0
        for _ in range(tries):
            found += bool(
                _lay_out(
                    layout, corpus.anywhere(sampler.rng), [style.seq_length] * unit, sampler, style
                )
            )
            if found == enough:
                return None
        wanting = (
            layout
            if layout and unit == 1
            else next(self.tasks[n] for n in step.tasks if self.tasks[n].paired)
        )
        return f"{wanting.name} needs {wanting.needs}"


def _divide(rows: range, parts: int, unit: int) -> list[range]:
    bounds = (rows.start + len(rows) // unit * part // parts * unit for part in range(parts + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _fill(
    layout: SentenceTask | None,
    unit: int,
    window: list[Segment],
    sampler: Sampler,
    style: RowFormat,
) -> list[list[Example]]:
    """One row or a pair of rows, from the window's text and then, while there is room, from anywhere."""

    def anchors() -> Iterator[Segment]:
        yield from sorted(window, key=len, reverse=True)
        for _ in count():
            yield sampler.corpus.anywhere(sampler.rng)

    rows: list[list[Example]] = [[] for _ in range(unit)]
    rooms, misses = [style.seq_length] * unit, 0
    for anchor in anchors():
        if examples := _lay_out(layout, anchor, rooms, sampler, style):
            for side, example in enumerate(examples):
                rows[side].append(example)
                rooms[side] -= len(example)
        elif rows[0]:
            misses += 1
        if min(rooms) < SMALLEST_EXAMPLE or misses == FILLER_TRIES:
            break
    return rows


def _lay_out(
    layout: SentenceTask | None,
    anchor: Segment,
    rooms: list[int],
    sampler: Sampler,
    style: RowFormat,
) -> list[Example] | None:
    """An example for each room. Two are consecutive passages, each arranged by the layout if there is one."""
    laid_out: list[Layout | None]
    if layout and len(rooms) == 1:
        laid_out = [layout.lay_out(anchor, rooms[0], sampler)]
    elif layout:
        laid_out = layout.lay_out_each(anchor, rooms, sampler)
    else:
        segments = sampler.consecutive(
            anchor, [length for room in rooms for length in sampler.lengths(room, 1)]
        )
        laid_out = [([segment], 0) for segment in segments] if segments else [None]
    examples = []
    for found, room in zip(laid_out, rooms, strict=False):
        if found is None:
            return None
        examples.append(Example(found[0], sampler.vocabulary, style))
        if layout:
            if len(examples[-1]) > room:
                raise UserError(
                    f"{layout.name} arranged {len(examples[-1])} tokens where {room} fit. Return no more than it gets."
                )
            examples[-1].column(layout.name)[0] = found[1]
    return examples
