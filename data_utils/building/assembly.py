"""Assemble a store from tokenised parts. This is the only serial step of `prepare`."""

import hashlib
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np

from data_utils.building.corpus_files import FileGroup
from data_utils.building.parts import PartCache, read_index
from data_utils.near_copies import document_groups, document_signatures
from data_utils.readers.builtin import PYTHON_DOCS
from data_utils.readers.reading import ReadSettings
from data_utils.readers.reports import Report
from data_utils.store import MANIFEST, PART_LIST, PARTS, Manifest, ReadAs, join_parts
from data_utils.support.errors import UserError
from data_utils.support.joined import Joined
from data_utils.tokenizing.coder import FLAG_BITS
from data_utils.tokenizing.tokenizer import Tokenizer

CHUNK_TOKENS = 1 << 16
SAMPLE_DOCUMENTS = 2
MAX_SKIPPED_FRACTION = 0.75  # Above this, the format was probably misdetected.
MAX_NOT_PROSE_FRACTION = 0.1  # Counted in characters.

FileReports = list[tuple[str, Report]]  # A large file has one for each of its pieces.


def assemble(
    folder: Path,
    group_keys: list[tuple[FileGroup, list[str]]],
    cache: PartCache,
    tokenizer: Tokenizer,
    reading: ReadSettings,
) -> None:
    """Fill `folder` from the parts of each group of files."""
    (folder / PARTS).mkdir()
    for key in dict.fromkeys(key for _, keys in group_keys for key in keys):
        cache.link(key, folder / PARTS / key)

    reports: FileReports = []
    tokens = 0
    for group, keys in group_keys:
        names = [file.name for file in group.files] or [PYTHON_DOCS]
        for key in keys:
            index = read_index(folder / PARTS / key)
            reports += zip(names, index.reports, strict=False)
            tokens += index.tokens
    write_store(
        folder,
        [key for _, keys in group_keys for key in keys],
        tokenizer,
        warnings=_check_reports(reports, tokens, reading),
        sources=_sources(reports),
        skipped_records=sum(report.skipped for _, report in reports),
    )


def write_store(
    folder: Path,
    keys: list[str],
    tokenizer: Tokenizer,
    *,
    warnings: list[str],
    sources: list[ReadAs],
    skipped_records: int,
) -> None:
    """Write a store's index files and manifest, given the parts in `folder` named by `keys`."""
    part_rows, starts, hashes, part_signatures = [], [], [], []
    spanning = set()  # The documents that continue in a later part.
    counts, frequency = np.zeros((2, tokenizer.size), np.int64)
    total = sentences = documents = 0
    for key in keys:
        index = read_index(folder / PARTS / key)
        if index.starts[0] if len(index.starts) else index.tokens:
            spanning.add(documents - 1)
        part_rows.append((key, index.size, index.tokens))
        starts.append(index.starts + total)
        hashes.append(index.hashes)
        part_signatures.append(index.signatures)
        counts += index.token_counts
        frequency += index.document_frequency
        total += index.tokens
        sentences += index.sentences
        documents += len(index.starts)

    part_list = np.array(part_rows, PART_LIST)
    tokens, flags = join_parts(folder, part_list, tokenizer.size, keep_open=False)
    bounds = np.concatenate([*starts, [total]])
    document_hashes = np.concatenate(hashes)
    signatures = np.concatenate(part_signatures)
    del part_signatures
    for number in spanning:
        span = bounds[number : number + 2]
        document_hashes[number] = _hash_spanning_document(tokens.between(*span), frequency)
        signatures[number] = document_signatures(cast(np.ndarray, tokens), span)[0]
    has_tokens = np.diff(bounds) > 0
    bounds = bounds[np.append(has_tokens, True)].astype("<i8")
    document_hashes = document_hashes[has_tokens]
    order = np.argsort(document_hashes, kind="stable")
    signatures = signatures[np.flatnonzero(has_tokens)[order]]

    arrays = {
        "parts": part_list,
        "hashes": document_hashes[order],
        "starts": bounds[order],
        "offsets": np.append(0, np.cumsum(np.diff(bounds)[order])).astype("<i8"),
        "token_counts": counts.astype("<i8"),
        "document_frequency": frequency.astype("<i8"),
        "signatures": signatures,
        "groups": document_groups(signatures).astype("<i8"),
    }
    for name, values in arrays.items():
        (folder / f"{name}.bin").write_bytes(values.data)
    tokenizer.copy_to(folder / "tokenizer")
    manifest = Manifest(
        key=_content_key(tokenizer, tokens, flags, bounds),
        tokenizer_key=tokenizer.key,
        vocab_size=tokenizer.size,
        parts=len(part_rows),
        documents=len(order),
        sentences=sentences,
        tokens=total,
        unknown_tokens=0 if tokenizer.unk_id is None else int(counts[tokenizer.unk_id]),
        empty_documents=documents - len(order),
        skipped_records=skipped_records,
        sources=sources,
        warnings=warnings,
        has_signatures=True,
        sample=list(pairwise(bounds[: SAMPLE_DOCUMENTS + 1].tolist())),
    )
    (folder / MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode() + b"\n")


def _sources(reports: FileReports) -> list[ReadAs]:
    """Summarise the detected formats, with one entry per format."""
    read_as = {name: report.read_as for name, report in reports}
    first_files = {how: name for name, how in reversed(read_as.items())}
    return [
        ReadAs(first_file=first_files[how], files=count, read_as=how)
        for how, count in Counter(read_as.values()).items()
    ]


def _check_reports(reports: FileReports, tokens: int, reading: ReadSettings) -> list[str]:
    """Return warnings about a corpus. Refuse it if it is mostly unreadable or is not prose."""
    warnings = []
    skips = [f"{name}, {report.first_skipped}" for name, report in reports if report.skipped]
    guessed = [(name, report) for name, report in reports if not report.is_extracted]
    skipped = sum(report.skipped for _, report in guessed)
    records = skipped + sum(report.records for _, report in guessed)
    if skipped > MAX_SKIPPED_FRACTION * records:
        first = next(f"{name}, {bad.first_skipped}" for name, bad in guessed if bad.skipped)
        raise UserError(
            f"{skipped:,} of the corpus's {records:,} records cannot be read, which is too many to "
            f"skip. Fix them, or set data_format, text_key or encoding. The first: {first}"
        )
    if not tokens and skips:
        raise UserError(f"nothing of the corpus can be read. The first: {skips[0]}")
    if not tokens:
        read = [f"{files.first_file} was read as {files.read_as}" for files in _sources(reports)]
        raise UserError(f"the corpus holds no text: {'; '.join(read)}.")
    if skips:
        skipped = sum(report.skipped for _, report in reports)
        warnings.append(f"Skipped {skipped:,} bad record(s). The first: {skips[0]}")

    not_prose = [(name, report) for name, report in reports if report.not_prose]
    if not_prose and reading.data_format == "auto" and not reading.text_key:
        name, largest = max(not_prose, key=lambda pair: pair[1].chars)
        problem = f"{name} does not look like prose: {largest.not_prose}."
        total = sum(report.chars for _, report in reports)
        if sum(report.chars for _, report in not_prose) > MAX_NOT_PROSE_FRACTION * total:
            raise UserError(
                f"{problem} Leave it out, set text_key to the field or column that holds the text "
                "or, to train on it as it is, set data_format (text, for plain text)."
            )
        warnings.append(f"{problem} It is a small part of the corpus, and is trained on as it is.")
    return warnings


def _hash_spanning_document(document: Joined, frequency: np.ndarray) -> int:
    """Return the hash of a document that spans parts, and count it only once in `frequency`."""
    anywhere = np.zeros(len(frequency), bool)
    digest = hashlib.sha256()
    for ids in document.views():
        here = np.bincount(ids, minlength=len(frequency)) > 0
        frequency -= here & anywhere
        anywhere |= here
        digest.update(ids.data)
    return int.from_bytes(digest.digest()[:8], "little")


def _content_key(tokenizer: Tokenizer, tokens: Joined, flags: Joined, bounds: np.ndarray) -> str:
    """Hash the content. Runs record this key, so it must not change between format versions."""
    digest = hashlib.sha256(tokenizer.key.encode())
    for ids, bits in zip(tokens.views(), flags.views(), strict=True):
        for start in range(0, len(ids), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            digest.update((ids[chunk].astype("<u4") << FLAG_BITS | bits[chunk]).data)
    digest.update(bounds.data)
    return digest.hexdigest()[:32]
