"""Search documents with an embedder, or write their passages for a vector store."""

import logging
from pathlib import Path
from typing import Any

from backbones.model_folder import ModelFolder
from data_utils.labelled import writing
from data_utils.readers.builtin import PYTHON_DOCS
from data_utils.readers.cells import has_text
from data_utils.readers.paths import find_files
from data_utils.readers.reading import ReadSettings
from data_utils.searchable import read_searchable
from data_utils.store import is_store
from data_utils.support.errors import UserError
from data_utils.support.options import read_config, validate
from pretrain.serving.predictor import VectorPredictor, as_list
from pretrain.storage import checkpoint
from pretrain.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


class Searcher:
    """An embedder with the index of some documents, which is built or updated when this is made.

    Args:
        model: A run, an embedder's folder or hub name, or an ONNX export.
        documents: Files, folders or globs. By default they are the run's.
        reading: How to read the files. A run's own settings apply to its documents.
    """

    def __init__(
        self,
        model: str | Path,
        documents: list[str] | None = None,
        device: str = "auto",
        cache_dir: str | None = None,
        **reading: Any,
    ) -> None:
        run = RunFolder(model)
        config = read_config(run.config) if run.has_started and run.config.is_file() else {}
        cache_dir = cache_dir or config.get("cache_dir")
        folder = _embedder_folder(model, cache_dir)
        if not documents:
            documents = _documents_of(run, config)
            reading = {
                key: config[key] for key in config.keys() & ReadSettings.model_fields
            } | reading
            reading["skip_bad_records"] = True
        # One scan in a folder should not stop every search. Each search names what it leaves out.
        settings = validate(ReadSettings, {"skip_bad_records": True} | reading)
        found = read_searchable(documents, settings, cache_dir)

        from backbones.retrieval import SearchIndex

        self.embedder = VectorPredictor(folder, device).embedder
        self.index = SearchIndex.build(self.embedder, found, cache_dir)

    def search(self, query: str, top: int = 10) -> list[dict[str, Any]]:
        """Return the best passages, each with its `file`, `page`, `id`, `text` and `score`."""
        from backbones.retrieval import best_first, query_vectors

        check_query(query, top)
        query = query.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
        scores = self.index.scores(query, *query_vectors(self.embedder, [query]))
        return [
            self.index.passage(number) | {"score": round(float(scores[number]), 6)}
            for number in best_first(scores, top)
        ]


def check_query(query: str, top: int) -> None:
    if not isinstance(query, str) or not has_text(query):
        raise UserError('the query should be one text that is not empty, such as "governing law".')
    if top < 1:
        raise UserError(f"top is {top}, but should be 1 or more.")


def write_passages(model: str | Path, source: Path, to: Path, settings: Any) -> None:
    """Write a row for each passage of the documents in `source`, given `predict`'s settings."""
    import pyarrow as pa

    if to.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{to} would be read as a document of {source}. Give --to another folder.")
    if settings.role == "query":
        raise UserError("passages are documents. For queries, give a table, without --passages.")
    text_key = ",".join(settings.text_keys or ()) or None
    reading = settings.reading.model_dump() | {"text_key": text_key}
    searcher = Searcher(model, [str(source)], settings.device, settings.cache_dir, **reading)
    index = searcher.index
    count, width = index.vectors.shape
    log.info(f"Writing {count:,} passages; {searcher.embedder.describe_prompt('document')}")
    rows = (
        index.passage(number) | {"embedding": as_list(vector)}
        for number, vector in enumerate(index.vectors)
    )
    types = {"file": pa.string(), "page": pa.int64(), "id": pa.string(), "text": pa.string()}
    # Vector stores recognise a list of fixed length as a vector.
    types["embedding"] = pa.list_(pa.float32(), width)
    writing.write_rows(to, rows, {name: name for name in types}, types)


def _embedder_folder(model: str | Path, cache_dir: str | None) -> Path:
    found = ModelFolder.open(model, cache_dir)
    if found.kind != "embedder":
        raise UserError(
            f"{model} is not an embedder, so it cannot encode passages. Give one, such as "
            "sentence-transformers/all-MiniLM-L6-v2, or make one with --config search.yaml."
        )
    return found.path


def _documents_of(run: RunFolder, config: dict[str, Any]) -> list[str]:
    """Return the paths of the text that a run was given, without its general text for replay."""
    fix = "Name the documents to search with --in FOLDER."
    if not run.has_started:
        raise UserError(f"this model is not a run, so it has no documents of its own. {fix}")
    corpora = run.spec().data.train
    if any(is_store(path) for corpus in corpora.values() for path in corpus.paths):
        # `extend` names the token store of text that has changed. Older checkpoints name its files.
        for saved in reversed(checkpoint.list_valid_checkpoints(run.checkpoints)):
            corpora = corpora | saved.spec.data.train
    replayed = [PYTHON_DOCS, *config.get("replay_data", ())]
    paths = [path for corpus in corpora.values() for path in corpus.paths if path not in replayed]
    if not paths or any(map(is_store, paths)):
        raise UserError(f"the run was not given files of documents. {fix}")
    try:
        find_files(paths)
    except UserError as error:
        raise UserError(f"the run's documents are not where they were: {error} {fix}") from None
    return paths
