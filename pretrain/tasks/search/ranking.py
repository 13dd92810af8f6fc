"""Tasks that learn a teacher's ranking of passages, using the corpus's sentences as queries.

`rank` trains the full encoder, so it can afford only a few passages per query. `words` and
`project` train one linear map, so each query can rank the entire corpus.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, cast

import numpy as np
from pydantic import Field

from backbones.sentence import without_projection
from data_utils.support.errors import UserError
from data_utils.support.options import Count, Pairs, setting
from data_utils.tokenizing.tokenizer import load_tokenizer
from pretrain.tasks.base import Context, Outcome, Score, Targets
from pretrain.tasks.search.base import SHORTEST_QUERY, SearchTask
from pretrain.tasks.search.index import PassageIndex
from pretrain.text.documents import FRAME, Document, Segment
from pretrain.text.example import Example, Rows
from pretrain.text.sampler import TextSource

if TYPE_CHECKING:
    from backbones.embedder import Embedder
    from pretrain.tasks.heads import Backbone, Head
    from pretrain.tasks.search.teachers import Teachers

log = logging.getLogger(__name__)

LEXICAL = {"bm25": 1.0, "lsa": 0.5}
FEWEST_PASSAGES = 20
LONGEST_PASSAGE = 512  # In tokens, for an embedder with no limit of its own.
TeacherName = Literal["bm25", "lsa", "start", "teacher"]
Weights = Annotated[dict[TeacherName, Annotated[float, Field(gt=0)]], Pairs]
QUERIES = "the most sentences of a corpus that serve as queries"


class RankingTask(SearchTask):
    needs = f"sentences of {SHORTEST_QUERY} tokens or more, from a corpus that the run trains on"

    class Options(SearchTask.Options):
        teachers: Weights = setting(
            {}, "`name=weight` of bm25, lsa, start and teacher (all that the run has)"
        )
        passages: Count = setting(20_000, "the most passages of a corpus that are ranked", ge=20)
        queries: Count = setting(10_000, QUERIES, ge=20)

    options: Options

    def set_up(self, context: Context) -> None:
        super().set_up(context)
        self.context = context
        room = self.room_in(self.passage_length(), "document")
        self.index = PassageIndex.of(
            context.stores, room, self.options.passages, self.options.queries
        )
        if len(self.index.passages) < FEWEST_PASSAGES:
            raise UserError(
                f"{self.name} needs {FEWEST_PASSAGES} passages to rank, and the text has "
                f"{len(self.index.passages)}. Give more, or set text_layout if it was misread."
            )
        self.weights = self.options.teachers or self.default_teachers()
        for role in self.weights.keys() - LEXICAL.keys() - context.models.keys():
            raise UserError(f"{self.name}_teachers names {role}, and this run has no such model.")
        self.teacher = context.model_folder("teacher") if "teacher" in self.weights else None

    def comparison_key(self) -> tuple[int, ...]:
        """Return the number of passages. Adding more lowers the score without any forgetting."""
        return (len(self.index.passages),)

    def identity(self) -> str | None:
        return self.teacher.digest if self.teacher else None

    def passage_length(self) -> int:
        """Return the most tokens in a passage's example."""
        return self.config.max_length or LONGEST_PASSAGE

    def default_teachers(self) -> dict[str, float]:
        start = {"start": 1.0} if self.context.starts_from_embedder else {}
        return LEXICAL | start | ({"teacher": 1.0} if "teacher" in self.context.models else {})

    def teachers(self) -> "Teachers":
        """Load the teachers. A command that does not train uses only the lexical ones."""
        from pretrain.tasks.search.teachers import Teachers, load_teacher

        context = self.context
        weights = self.weights if context.device else LEXICAL
        models = {}
        if self.teacher and context.device:
            models["teacher"] = load_teacher(self.teacher, context.device)
        if "start" in weights:
            models["start"] = self.start_model()
        by_name = {str(name): weight for name, weight in weights.items()}
        return Teachers(self.index, by_name, models, context.tokenizer, context.cache_dir)

    def start_model(self) -> "Embedder":
        from backbones.embedder import Embedder

        folder = self.context.model_folder("start").path
        return Embedder(folder, str(self.context.device), files=self.files)

    def score(self, outcome: Outcome) -> Score:
        """Return how often the student's top passage is the teacher's."""
        agreement, chance = outcome.predictions.mean(0).tolist()
        return Score("agreement", agreement, chance)


class Rank(RankingTask):
    """Rank a few retrieved passages for each query as the teacher does."""

    name = "rank"
    rows_per_group = 4  # A row holds one candidate, and the first holds the query too.

    class Options(RankingTask.Options):
        temperature: float = setting(0.05, "divides the cosines", gt=0)

    options: Options

    def set_up(self, context: Context) -> None:
        super().set_up(context)
        self.ranking = self.teachers().ranking()

    def passage_length(self) -> int:
        return min(style.seq_length for style in self.context.styles)

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        """Return a query, the best passage other than its source, and random other candidates."""
        numbers = self.index.queries.within(source.sampler.corpus)
        if not len(numbers):
            return []
        number = numbers[source.sampler.choose(len(numbers))]
        passages, scores = self.ranking.passages[number], self.ranking.scores[number]
        others = 2 + rng.permutation(len(passages) - 2)[: self.rows_per_group - 1]
        places = [1, *others]
        query = self.index.queries.segment(number)
        query.stop = min(query.stop, query.start + source.rooms[0] // 3)
        views = [self.view(source, query, "query")]
        rooms = [*source.rooms[1:], source.rooms[0] - len(views[0])]
        is_first = source.rooms[0] == source.sampler.style.seq_length
        for place, tokens in zip(places, rooms, strict=True):
            passage = self.index.passages.segment(passages[place])
            room = self.room_in(tokens, "document")
            if len(passage) > room and not is_first:
                return []
            passage.stop = min(passage.stop, passage.start + room)
            views.append(self.view(source, passage, "document"))
            views[-1].column(self.name)[0] = scores[place]
        return views

    def targets(self, rows: Rows) -> Targets:
        groups = rows.groups()
        starts = np.array([[example.start for example in views] for views in groups])
        return Targets(starts, rows.column(self.name).ravel()[starts[:, 1:]], pooled=True)

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks.search.heads import CandidateOrder

        return CandidateOrder(encoder, self.options.temperature)


class LinearRanking(RankingTask):
    """A ranking task whose rows only list query indices. The head holds the features."""

    alone = True
    groups_per_row = 1

    def set_up(self, context: Context) -> None:
        super().set_up(context)
        self.query_tokens = list(map(np.array, self.index.queries.tokens()))
        self.query_lengths = np.array(list(map(len, self.query_tokens)))
        if context.device:
            self.teachers().ranking()  # This fills the cache, so that a head is quick to make.

    def views(self, source: TextSource, rng: np.random.Generator) -> list[Example]:
        """Return one example with as many queries as fit. The encoder never reads it."""
        numbers = self.index.queries.within(source.sampler.corpus)
        if not len(numbers):
            return []
        room = source.rooms[0] - FRAME
        drawn = numbers[rng.integers(len(numbers), size=room // SHORTEST_QUERY)]
        ends = self.query_lengths[drawn].cumsum()
        drawn = drawn[: max(ends.searchsorted(room, "right"), 1)]
        tokens = np.concatenate([self.query_tokens[number] for number in drawn])[:room]
        text = Document(tokens, np.zeros(len(tokens), np.uint8), source.anchor.document.store, 0)
        example = source.example([Segment(text, 0, len(text))])
        example.column(self.name)[1 + ends[: len(drawn)] - self.query_lengths[drawn]] = drawn
        return [example]

    def targets(self, rows: Rows) -> Targets:
        targets = super().targets(rows)
        return replace(targets, labels=targets.labels.astype(np.int64))

    def show(self, label: float) -> str:
        return "ranks the corpus"


class Words(LinearRanking):
    """Fit a vector for each token, and make the encoder output the mean over a text."""

    name = "words"

    class Options(RankingTask.Options):
        queries: Count = setting(200_000, QUERIES, ge=20)

    def set_up(self, context: Context) -> None:
        super().set_up(context)
        if self.config.pooling != "mean" or self.config.projects:
            raise UserError(
                "words needs a model that pools by the mean and has no dense layer. "
                "Give pooling: mean, or another task, such as --modes ict."
            )

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks.search.linear import WordVectors

        passages = self.index.passages.tokens()
        return WordVectors(encoder, self.teachers().ranking(), passages, self.query_tokens)


class Project(LinearRanking):
    """Fit a dense layer on top of a frozen embedder."""

    name = "project"

    def set_up(self, context: Context) -> None:
        log.info(
            "The encoder stays as it is, and a dense layer after it is fitted for search. To "
            "change the encoder itself, as for fine-tuning, name other tasks, as in --modes mlm."
        )
        folder = context.folder
        if not folder or load_tokenizer(folder, context.cache_dir).key != context.tokenizer.key:
            raise UserError(
                "project leaves the encoder as it is, so it needs init, with its own vocabulary. "
                "To change the encoder, name other tasks, as in --modes mlm."
            )
        super().set_up(context)
        if self.config.truncate_dim:
            raise UserError(
                "project cannot follow the embedder's truncate_dim. Take that out of a copy of its "
                "config_sentence_transformers.json, or name other tasks, as in --modes ict."
            )

    def start_model(self) -> "Embedder":
        """Load the frozen embedder. Every checkpoint has it, so a resume needs no other folder."""
        from backbones.embedder import Embedder

        assert self.context.folder
        files = without_projection(self.files)
        return Embedder(self.context.folder, str(self.context.device), files=files)

    def head(self, encoder: "Backbone") -> "Head":
        from pretrain.tasks.search.linear import Projection

        teachers = self.teachers()
        start = cast("Embedder", teachers.models.get("start") or self.start_model())
        return Projection(
            encoder,
            teachers.ranking(),
            teachers.vectors(start, self.index.passages, "document"),
            teachers.vectors(start, self.index.queries, "query"),
        )
