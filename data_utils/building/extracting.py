"""Extracting the prose of a corpus's PDF, Word, HTML and Markdown files, each once, into the cache.

It comes before any tokenising, so that all the files that cannot be read are named at once.
"""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from data_utils.building.hashing import Stamp, check_unchanged
from data_utils.building.progress import progress
from data_utils.readers.extraction import document_format, extract
from data_utils.readers.reading import InputFile, ReadSettings
from data_utils.support.errors import UserError
from data_utils.support.files import write_json
from data_utils.support.pool import WorkerDied, ordered_map
from data_utils.support.ranks import rank, world_size

BYTES_WORTH_A_WORKER = 1 << 20
MOST_NAMED = 100


def extract_all(targets: Mapping[Stamp, Path], reading: ReadSettings, cores: int) -> None:
    """Write each file's paragraphs to its target, unless they are there already."""
    jobs = [(file, target) for file, target in targets.items() if not target.exists()]
    # Each rank begins at another file, so that it finds most of them done by the others.
    turn = rank() * len(jobs) // world_size()
    jobs = jobs[turn:] + jobs[:turn]
    total = sum(file.size for file, _ in jobs)
    workers = min(cores, len(jobs), total // BYTES_WORTH_A_WORKER)
    results = ordered_map(partial(_extract, reading), jobs, workers if workers > 1 else 0, ahead=64)
    problems = []
    with progress("Extracting", total) as bar, closing(results):
        for file, _ in jobs:
            try:
                problem = next(results)
            except WorkerDied as death:
                raise WorkerDied(f"{death} while it read {file.name}. Leave that out.") from None
            problems += [problem] if problem else []
            bar.update(file.size)
    if problems and not reading.skip_bad_records:
        lines = sorted(problems)[:MOST_NAMED]
        lines += [f"and {len(problems) - MOST_NAMED:,} more"] if problems[MOST_NAMED:] else []
        raise UserError(
            f"{len(problems):,} of {len(targets):,} document(s) cannot be read. Mend them, or set "
            "skip_bad_records to leave them out.\n  " + "\n  ".join(lines)
        )


def _extract(reading: ReadSettings, job: tuple[Stamp, Path]) -> str | None:
    """Returns why the file cannot be read, if it cannot."""
    file, target = job
    kind = document_format(file.path, reading)
    if not kind or target.exists():
        return None
    try:
        paragraphs = extract(InputFile(file.path, reading), kind)
    except UserError as problem:
        return str(problem)
    check_unchanged([file])
    write_json(target, paragraphs)
    return None
