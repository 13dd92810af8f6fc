"""Extract the text of a corpus's PDF, Word, HTML, Markdown and e-mail files into the cache.

This runs before tokenising, so that all unreadable files are reported in one error.
"""

import json
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from data_utils.building.hashing import Stamp, check_unchanged
from data_utils.building.progress import progress
from data_utils.readers.extraction import document_format, read_documents
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.support.errors import UserError
from data_utils.support.files import atomic_write
from data_utils.support.pool import WorkerDied, ordered_map
from data_utils.support.ranks import rotate_by_rank

BYTES_WORTH_A_WORKER = 1 << 20
MAX_LISTED_FILES = 100


def extract_all(targets: Mapping[Stamp, Path], reading: ReadSettings, cores: int) -> None:
    """Write each file's text to its target path, unless that exists already."""
    jobs = rotate_by_rank([job for job in targets.items() if not job[1].exists()])
    total = sum(file.size for file, _ in jobs)
    workers = min(cores, len(jobs), total // BYTES_WORTH_A_WORKER)
    results = ordered_map(partial(_extract, reading), jobs, workers if workers > 1 else 0, ahead=64)
    problems = []
    with progress("Extracting", total) as bar, closing(results):
        for file, _ in jobs:
            try:
                problem = next(results)
            except WorkerDied as death:
                raise WorkerDied(f"{death} while it read {file.name}. Remove that file.") from None
            problems += [problem] if problem else []
            bar.update(file.size)
    if problems:
        lines = sorted(problems)[:MAX_LISTED_FILES]
        lines += [f"and {len(problems) - len(lines):,} more"] if problems[len(lines) :] else []
        raise UserError(
            f"{len(problems):,} of {len(targets):,} document(s) cannot be read. Fix them, or set "
            "skip_bad_records to leave them out.\n  " + "\n  ".join(lines)
        )


def _extract(reading: ReadSettings, job: tuple[Stamp, Path]) -> str | None:
    """Extract one file. Return its first bad record's message, unless those are to be skipped."""
    stamp, target = job
    file, kind = InputFile(stamp.path, reading), document_format(stamp.path, reading)
    if not kind or target.exists():
        return None
    try:
        with atomic_write(target) as draft, draft.open("w", encoding="ascii") as out:
            for item in read_documents(file, kind):
                if isinstance(item, dict) and not reading.skip_bad_records:
                    raise UserError(f"{file.path}{item['error']}")
                out.write(json.dumps(item) + "\n")
            check_unchanged([stamp])
    except UserError as problem:
        return str(problem)
    return None
