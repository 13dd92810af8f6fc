"""Making a store of finished parts: the one step of `prepare` that a single process does alone."""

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

TOKENS_AT_ONCE = 1 << 16
SAMPLE_DOCUMENTS = 2
MOST_SKIPPED = 0.75  # Of the records. With more, the files are not what they were taken for.
MOST_NOT_PROSE = 0.1  # Of the characters.

FileReports = list[tuple[str, Report]]  # A large file has one for each of its pieces.


def assemble(
    folder: Path,
    made: list[tuple[FileGroup, list[str]]],
    cache: PartCache,
    tokenizer: Tokenizer,
    reading: ReadSettings,
) -> None:
    """Fill `folder` from the parts of each group of files."""
    (folder / PARTS).mkdir()
    for key in dict.fromkeys(key for _, keys in made for key in keys):
        cache.link(key, folder / PARTS / key)

    reports: FileReports = []
    tokens = 0
    for group, keys in made:
        names = [file.name for file in group.files] or [PYTHON_DOCS]
        for key in keys:
            index = read_index(folder / PARTS / key)
            reports += zip(names, index.reports, strict=False)
            tokens += index.tokens
    write_store(
        folder,
        [key for _, keys in made for key in keys],
        tokenizer,
        warnings=_judge(reports, tokens, reading),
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
    """Write the rest of a store, given the parts that lie in `folder` under these `keys`."""
    listed, starts, hashes, signed = [], [], [], []
    run_on = set()  # The documents that go on in a later part.
    counts, frequency = np.zeros((2, tokenizer.size), np.int64)
    total = sentences = opened = 0
    for key in keys:
        index = read_index(folder / PARTS / key)
        if index.starts[0] if len(index.starts) else index.tokens:
            run_on.add(opened - 1)
        listed.append((key, index.size, index.tokens))
        starts.append(index.starts + total)
        hashes.append(index.hashes)
        signed.append(index.signatures)
        counts += index.token_counts
        frequency += index.document_frequency
        total += index.tokens
        sentences += index.sentences
        opened += len(index.starts)

    part_list = np.array(listed, PART_LIST)
    tokens, flags = join_parts(folder, part_list, tokenizer.size, keep_open=False)
    bounds = np.concatenate([*starts, [total]])
    by_file = np.concatenate(hashes)
    signatures = np.concatenate(signed)
    del signed
    for number in run_on:
        span = bounds[number : number + 2]
        by_file[number] = _mend_run_on(tokens.between(*span), frequency)
        signatures[number] = document_signatures(cast(np.ndarray, tokens), span)[0]
    has_tokens = np.diff(bounds) > 0
    bounds = bounds[np.append(has_tokens, True)].astype("<i8")
    by_file = by_file[has_tokens]
    order = np.argsort(by_file, kind="stable")
    signatures = signatures[np.flatnonzero(has_tokens)[order]]

    arrays = {
        "parts": part_list,
        "hashes": by_file[order],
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
        parts=len(listed),
        documents=len(order),
        sentences=sentences,
        tokens=total,
        unknown_tokens=0 if tokenizer.unk_id is None else int(counts[tokenizer.unk_id]),
        empty_documents=opened - len(order),
        skipped_records=skipped_records,
        sources=sources,
        warnings=warnings,
        has_signatures=True,
        sample=list(pairwise(bounds[: SAMPLE_DOCUMENTS + 1].tolist())),
    )
    (folder / MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode() + b"\n")


def _sources(reports: FileReports) -> list[ReadAs]:
    """What the files were taken to be, with like files together."""
    read_as = {name: report.read_as for name, report in reports}
    first_files = {how: name for name, how in reversed(read_as.items())}
    return [
        ReadAs(first_file=first_files[how], files=count, read_as=how)
        for how, count in Counter(read_as.values()).items()
    ]


def _judge(reports: FileReports, tokens: int, reading: ReadSettings) -> list[str]:
    """The warnings about a corpus. One that was mostly left out, or is not prose, is refused."""
    warnings = []
    skips = [f"{name}, {report.first_skipped}" for name, report in reports if report.skipped]
    guessed = [(name, report) for name, report in reports if not report.is_extracted]
    skipped = sum(report.skipped for _, report in guessed)
    records = skipped + sum(report.records for _, report in guessed)
    if skipped > MOST_SKIPPED * records:
        first = next(f"{name}, {one.first_skipped}" for name, one in guessed if one.skipped)
        raise UserError(
            f"{skipped:,} of the corpus's {records:,} records cannot be read, which is too many to "
            f"skip. Mend them, or set data_format, text_key or encoding. The first: {first}"
        )
    if not tokens and skips:
        raise UserError(f"nothing of the corpus can be read. The first: {skips[0]}")
    if not tokens:
        read = [f"{one.first_file} was read as {one.read_as}" for one in _sources(reports)]
        raise UserError(f"the corpus holds no text: {'; '.join(read)}.")
    if skips:
        skipped = sum(report.skipped for _, report in reports)
        warnings.append(f"Skipped {skipped:,} bad record(s). The first: {skips[0]}")

    odd = [(name, report) for name, report in reports if report.not_prose]
    if odd and reading.data_format == "auto" and not reading.text_key:
        name, largest = max(odd, key=lambda pair: pair[1].chars)
        problem = f"{name} does not look like prose: {largest.not_prose}."
        total = sum(one.chars for _, one in reports)
        if sum(one.chars for _, one in odd) > MOST_NOT_PROSE * total:
            raise UserError(
                f"{problem} Leave it out, set text_key to the field or column that holds the text "
                "or, to train on it as it is, set data_format (text, for plain text)."
            )
        warnings.append(f"{problem} It is a small part of the corpus, and is trained on as it is.")
    return warnings


def _mend_run_on(document: Joined, frequency: np.ndarray) -> int:
    """The hash of a document in several parts. Each part counted it, so its counts are mended."""
    anywhere = np.zeros(len(frequency), bool)
    digest = hashlib.sha256()
    for ids in document.views():
        here = np.bincount(ids, minlength=len(frequency)) > 0
        frequency -= here & anywhere
        anywhere |= here
        digest.update(ids.data)
    return int.from_bytes(digest.digest()[:8], "little")


def _content_key(tokenizer: Tokenizer, tokens: Joined, flags: Joined, bounds: np.ndarray) -> str:
    """A run's record holds this, so it depends on the text alone, in every format version."""
    digest = hashlib.sha256(tokenizer.key.encode())
    for ids, bits in zip(tokens.views(), flags.views(), strict=True):
        for start in range(0, len(ids), TOKENS_AT_ONCE):
            some = slice(start, start + TOKENS_AT_ONCE)
            digest.update((ids[some].astype("<u4") << FLAG_BITS | bits[some]).data)
    digest.update(bounds.data)
    return digest.hexdigest()[:32]
