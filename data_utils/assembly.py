"""Making a store of finished parts: the one step of `prepare` that a single process does alone."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from data_utils.readers.builtin import PYTHON_DOCS
from data_utils.readers.corpus_files import Bundle
from data_utils.readers.doubts import Report, warnings_of
from data_utils.store import MANIFEST, PART_LIST, SAMPLE_DOCUMENTS, Manifest, ReadAs, join_parts
from data_utils.support.errors import UserError
from data_utils.support.joined import Joined
from data_utils.tokenizing import parts
from data_utils.tokenizing.coder import FLAG_BITS
from data_utils.tokenizing.tokenizer import Tokenizer

TOKENS_AT_ONCE = 1 << 16

FileReports = list[tuple[str, Sequence[Report]]]


def assemble(
    folder: Path, made: list[tuple[Bundle, list[str]]], shelf: parts.Shelf, tokenizer: Tokenizer
) -> None:
    """Fill `folder` from each bundle's parts."""
    (folder / parts.FOLDER).mkdir()
    for key in dict.fromkeys(key for _, keys in made for key in keys):
        shelf.link(key, folder / parts.FOLDER / key)

    listed, starts, hashes, files = [], [], [], FileReports()
    run_on = set()  # the documents that go on in a later part
    # These take their length from the parts, which spares loading the tokenizer.
    counts = frequency = np.zeros(1, np.int64)
    total = unknown = sentences = opened = 0
    for bundle, keys in made:
        reports: list[Report] = []
        for key in keys:
            index = parts.read_index(folder / parts.FOLDER / key)
            if index.starts[0] if len(index.starts) else index.tokens:
                run_on.add(opened - 1)
            listed.append((key, index.size, index.tokens))
            starts.append(index.starts + total)
            hashes.append(index.hashes)
            counts, frequency = counts + index.token_counts, frequency + index.document_frequency
            reports += index.reports
            total, opened = total + index.tokens, opened + len(index.starts)
            unknown, sentences = unknown + index.unknown_tokens, sentences + index.sentences
        names = [file.name for file in bundle.files] or [PYTHON_DOCS]
        files += zip(
            names, [reports] if len(names) == 1 else ([report] for report in reports), strict=True
        )

    sources, warnings = sources_of(files), warnings_of(files)
    skipped = sum(report.skipped for _, reports in files for report in reports)
    if not total:
        read = "; ".join(f"{source.first_file} was read as {source.read_as}" for source in sources)
        raise UserError(
            f"the corpus holds no text: {read}."
            + f" All {skipped:,} records were skipped as bad." * (skipped > 0)
        )
    part_list = np.array(listed, PART_LIST)
    tokens, flags = join_parts(folder, part_list, len(counts), keep_open=False)
    bounds, by_file = np.concatenate([*starts, [total]]), np.concatenate(hashes)
    for document in run_on:
        by_file[document] = _mend_run_on(
            tokens.between(*bounds[document : document + 2]), frequency
        )
    has_tokens = np.diff(bounds) > 0
    bounds, by_file = bounds[np.append(has_tokens, True)].astype("<i8"), by_file[has_tokens]
    order = np.argsort(by_file, kind="stable")

    offsets = np.append(0, np.cumsum(np.diff(bounds)[order]))
    _save(folder, hashes=by_file[order], starts=bounds[order], offsets=offsets, parts=part_list)
    _save(folder, token_counts=counts, document_frequency=frequency)
    tokenizer.copy_to(folder / "tokenizer")
    manifest = Manifest(
        key=_content_key(tokenizer, tokens, flags, bounds),
        tokenizer_key=tokenizer.key,
        vocab_size=len(counts),
        parts=len(listed),
        documents=len(order),
        sentences=sentences,
        tokens=total,
        unknown_tokens=unknown,
        empty_documents=opened - len(order),
        skipped_records=skipped,
        sources=sources,
        warnings=warnings,
        sample=list(pairwise(bounds[: SAMPLE_DOCUMENTS + 1].tolist())),
    )
    (folder / MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode() + b"\n")


def sources_of(files: FileReports) -> list[ReadAs]:
    """What the files were taken to be, with like files together."""
    sources: dict[str, ReadAs] = {}
    for name, reports in files:
        read_as = reports[0].read_as if reports else "empty"
        sources.setdefault(read_as, ReadAs(first_file=name, files=0, read_as=read_as)).files += 1
    return list(sources.values())


def _mend_run_on(document: Joined, frequency: np.ndarray) -> int:
    """Each part has counted its share of this document as one. Count it once, and give the hash of the whole."""
    anywhere = np.zeros(len(frequency), bool)
    for ids in document.views():
        here = np.zeros(len(frequency), bool)
        here[ids] = True
        frequency -= here & anywhere
        anywhere |= here
    return parts.document_hash(document.views())


def _content_key(tokenizer: Tokenizer, tokens: Joined, flags: Joined, bounds: np.ndarray) -> str:
    """A run's record holds this, so it depends on the text alone, and must be the same in every format version."""
    digest = hashlib.sha256(tokenizer.key.encode())
    for ids, bits in zip(tokens.views(), flags.views(), strict=True):
        for at in range(0, len(ids), TOKENS_AT_ONCE):
            some = slice(at, at + TOKENS_AT_ONCE)
            digest.update((ids[some].astype("<u4") << FLAG_BITS | bits[some]).data)
    digest.update(bounds.data)
    return digest.hexdigest()[:32]


def _save(folder: Path, **arrays: np.ndarray) -> None:
    for name, values in arrays.items():
        (folder / f"{name}.bin").write_bytes(
            values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
        )
