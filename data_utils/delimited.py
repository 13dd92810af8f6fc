"""CSV and TSV as people save them: any usual separator, a title above the header or no header, quoted or not."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from data_utils.errors import UserError
from data_utils.reading import MAX_RECORD_CHARS, InputFile

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "paragraph", "passage")
SEPARATORS = "\t,;|"
ONE_COLUMN = "\x1f"  # a separator that text does not hold, so that a lone column's commas are text
SAMPLE_CHARS = 1 << 21
MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str] | csv.Error]]:
        """Each row that is not empty, or what is wrong with it, and the line on which it begins."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.separator, quoting=quoting, strict=True, skipinitialspace=True)  # type: ignore[arg-type]
        while True:
            line = reader.line_num + 1
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield line, error
            else:
                if any(map(str.strip, row)):
                    yield line, row

    def sample(self, text: str, count: int | None = 200) -> list[tuple[int, list[str]]]:
        """The first rows; a broken one has no cells."""
        rows = islice(self.rows(io.StringIO(text)), count)
        return [(line, row if isinstance(row, list) else []) for line, row in rows]


def read_delimited(file: InputFile) -> Iterator[tuple[int, dict[str, str]]]:
    with file.open_text() as stream:
        sample = stream.read(SAMPLE_CHARS).lstrip("\ufeff")
    dialect = _dialect(file, sample)
    if not (rows := dialect.sample(sample)):
        return
    first_line, header = _header(file, rows)
    names = _column_names(header)
    separator = {"\t": "tabs", ONE_COLUMN: "lines"}.get(dialect.separator, repr(dialect.separator))
    file.notes.append(f"separated by {separator}" + ("" if dialect.quoted else " and unquoted"))
    if first_line > rows[0][0]:
        file.notes.append(f"read from line {first_line}")
    if _is_data(header) and not _names_text(file, header):
        names = [str(number) for number in range(1, len(header) + 1)]
        header = []
        file.notes.append("no header")

    for line, row in dialect.rows(text for _, text in file.lines(checked=False)):
        if line < first_line or row == header:  # joined files repeat their header
            continue
        if isinstance(row, csv.Error):
            if "field limit" in str(row):
                raise file.too_long(line)
            file.bad_record(line, f"a quoted field is cut off or holds a lone quote ({row})")
        elif len(row) < len(names) or any(map(str.strip, row[len(names) :])):
            cause = f"{len(row)} field(s) separated by {separator}, where line {first_line} has {len(names)}"
            file.bad_record(line, cause, "Quote fields that hold the separator, or set delim")
        elif file.decodable("".join(row), line):
            yield line, dict(zip(names, row, strict=False))


def has_text_header(file: InputFile) -> bool:
    """Whether a file whose name does not tell is a table: a header names a text column, and most rows fit it."""
    for separator in SEPARATORS:
        rows = [row for _, row in Dialect(separator).sample(file.head, 2 * MAX_TITLE_ROWS)]
        for at, row in enumerate(rows[:MAX_TITLE_ROWS]):
            if len(row) > 1 and _names_text(file, row) and not _is_data(row):
                fitting = [len(other) == len(row) for other in rows[at + 1 :]]
                if 2 * sum(fitting) >= len(fitting) > 0:
                    return True
    return False


def _dialect(file: InputFile, sample: str) -> Dialect:
    declared = re.match(r'"?sep=(.)"?\n', sample)  # Excel's hint
    if chosen := file.reading.delim or (declared and declared[1]):
        dialect = Dialect(chosen)
    else:
        dialect = max(map(Dialect, (ONE_COLUMN, *SEPARATORS)), key=lambda dialect: _fit(file, dialect, sample))
    if dialect.separator != "\t" and (dialect.separator != ONE_COLUMN or file.suffix != ".tsv"):
        return dialect

    # In many TSV files a quote is an ordinary character, and reading it as CSV's would merge rows.
    def sound_rows(dialect: Dialect) -> int:
        widths = [len(row) for _, row in dialect.sample(sample, None)]
        if dialect.separator == ONE_COLUMN:
            return -widths.count(0)
        return 2 * max(Counter(filter(None, widths)).values(), default=0) - len(widths)

    return max(dialect, replace(dialect, quoted=False), key=sound_rows)


def _fit(file: InputFile, dialect: Dialect, sample: str) -> tuple[bool, float]:
    """How well a separator explains the sample: by a header with a text column, then by rows of one width."""
    rows = [row for _, row in dialect.sample(sample)]
    if not rows:
        return False, 0
    named = any(_names_text(file, row) and not _is_data(row) for row in rows[:MAX_TITLE_ROWS])
    if dialect.separator == ONE_COLUMN:
        return named, 1 if named else 0.5
    width = _usual_width(rows)
    if width < 2:
        return False, 0
    return named, sum(len(row) == width for row in rows) / len(rows)


def _header(file: InputFile, rows: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    """The table's first row. A title above it has fewer cells, or is one cell padded with empty ones."""
    width = _usual_width([row for _, row in rows])
    top = rows[:MAX_TITLE_ROWS]
    for line, row in top:
        if _names_text(file, row) and not _is_data(row) and len(row) >= min(width, 2):
            return line, _trimmed(row, rows)
    for line, row in top:
        if len(row) >= width and sum(bool(cell.strip()) for cell in row) >= min(width, 2):
            return line, _trimmed(row, rows)
    raise UserError(f"{file.path} has no header or full row in its first {MAX_TITLE_ROWS}. Set delim or data_format.")


def _trimmed(header: list[str], rows: list[tuple[int, list[str]]]) -> list[str]:
    """A header without the empty cell that a trailing separator adds, unless the rows have that column too."""
    width = _usual_width([row for _, row in rows])
    return header[:width] if not any(header[width:]) else header


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in rows if row)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _column_names(header: list[str]) -> list[str]:
    """Empty and repeated names get their column's number, so that no column hides another."""
    names: list[str] = []
    for number, cell in enumerate(map(str.strip, header), 1):
        names.append(cell if cell and cell not in names else f"{cell}{number}")
    return names


def _names_text(file: InputFile, row: list[str]) -> bool:
    key = (file.reading.text_key or "").casefold()
    wanted = TEXT_NAMES if not key or key.isdigit() else (key, *TEXT_NAMES)
    return any(cell.strip().casefold() in wanted for cell in row if len(cell) < 200)


def _is_data(row: list[str]) -> bool:
    """Names of columns are short, and are neither numbers nor sentences."""
    return any(
        len(cell) > 60 or len(cell.split()) > 6 or re.search(r"^[-\d.]+$|\s.*\w\w\w ?[.!]$|。", cell) for cell in row
    )
