"""CSV and TSV as people save them: any usual separator, a title above the header or no header, quoted or not."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from data_utils.readers import reading
from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "paragraph", "passage")
SEPARATORS = "\t,;|"
ONE_COLUMN = "\x1f"  # a separator that text does not hold, so that a lone column's commas are text
NUMBER = re.compile(r"[-+\d.,:/ ]+")
FENCE = re.compile(r"```\w*\s*")  # around a table that was pasted from Markdown
SAMPLE_CHARS = 1 << 21
MAX_TITLE_ROWS = 20
MAX_FIELDS = 100_000  # in a row; each costs far more memory than its separator
USUAL_NAMES = (*TEXT_NAMES, "id", "idx", "index", "label", "title", "url", "name", "date")
MANY_LINES = 10
TOO_WIDE, TOO_LONG = (
    f"a row has more than the limit of {MAX_FIELDS:,} fields",
    "over the field limit",
)


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str] | csv.Error]]:
        """Each row that is not empty, or what is wrong with it, and the line on which it begins."""
        return ((span.start, row) for span, row in self.spans(lines))

    def spans(self, lines: Iterable[str]) -> Iterator[tuple[range, list[str] | csv.Error]]:
        """As `rows`, with all the lines of each. A row past a limit is the last."""
        csv.field_size_limit(max(csv.field_size_limit(), reading.MAX_RECORD_CHARS))
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        size = fields = quotes = 0  # of the row so far

        def measured() -> Iterator[str]:
            nonlocal size, fields, quotes
            for line in lines:
                if (size := size + len(line)) > reading.MAX_RECORD_CHARS:
                    raise csv.Error(TOO_LONG)
                if size < MAX_FIELDS:
                    quotes += line.count('"')
                for start in range(0, len(line), SAMPLE_CHARS) if size >= MAX_FIELDS else ():
                    runs = line[start : start + SAMPLE_CHARS].split('"', -1 if self.quoted else 0)
                    fields += "".join(runs[quotes % 2 if self.quoted else 0 :: 2]).count(
                        self.separator
                    )
                    quotes += len(runs) - 1
                    if fields >= MAX_FIELDS:
                        raise csv.Error(TOO_WIDE)
                yield line

        reader = csv.reader(
            measured(),
            delimiter=self.separator,
            quoting=quoting,
            strict=True,
            skipinitialspace=True,
        )  # type: ignore[arg-type]
        while True:
            line, size, fields, quotes = reader.line_num + 1, 0, 0, 0
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield range(line, reader.line_num + 1), error
            else:
                if any(map(str.strip, row)) and not (len(row) == 1 and FENCE.fullmatch(row[0])):
                    yield range(line, reader.line_num + 1), row

    def sample(self, text: str, count: int | None = 200) -> list[tuple[int, list[str]]]:
        """The first rows; a broken one has no cells."""
        rows = islice(self.rows(io.StringIO(text)), count)
        return [(line, row if isinstance(row, list) else []) for line, row in rows]


def read_delimited(file: InputFile) -> Iterator[tuple[int, dict[str, str]]]:
    sample = _sample(file)
    dialect = _dialect(file, sample)
    if not (rows := dialect.sample(sample)):
        return
    first_line, header = _header(file, dialect, rows)
    names = _column_names(header)
    separator = {"\t": "tabs", ONE_COLUMN: "lines"}.get(dialect.separator, repr(dialect.separator))
    file.notes.append(f"separated by {separator}" + ("" if dialect.quoted else " and unquoted"))
    if first_line > rows[0][0]:
        file.notes.append(f"read from line {first_line}")
    if (above := sum(line < first_line and _filled(row) >= len(names) for line, row in rows)) > 2:
        file.doubts["title"] = (
            f"has {above} full rows above its header on line {first_line}, which are left out."
        )
    if not _is_header(
        file, header, [row for line, row in rows if line > first_line and len(row) == len(header)]
    ):
        names = [str(number) for number in range(1, len(header) + 1)]
        header = []
        file.notes.append("no header")

    for line, row in _rows(file, dialect, len(names)):
        if line < first_line or row == header:  # joined files repeat their header
            continue
        if isinstance(row, csv.Error):
            file.bad_record(line, f"a quoted field is cut off or holds a lone quote ({row})")
        elif len(row) < len(names) or any(map(str.strip, row[len(names) :])):
            cause = f"{len(row)} field(s) separated by {separator}, where line {first_line} has {len(names)}"
            file.bad_record(line, cause, "Quote fields that hold the separator, or set delim")
        elif file.decodable("".join(row), line):
            yield line, dict(zip(names, row, strict=False))


def _sample(file: InputFile) -> str:
    """The first lines. A very long one loses its middle, which leaves its quotes and most of its separators."""
    with file.open_text() as stream:
        text, rest = (
            stream.read(SAMPLE_CHARS).lstrip("\ufeff"),
            stream.readline(reading.MAX_RECORD_CHARS),
        )
    return text + rest if len(rest) < SAMPLE_CHARS else text.rstrip('"') + rest[-1000:].lstrip('"')


def _rows(
    file: InputFile, dialect: Dialect, width: int
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """A quote that is never closed swallows the rows below it, so those are read again, each line by itself."""
    again, passed = file.anew().lines(checked=False), 0
    for span, row in dialect.spans(text for _, text in file.lines(checked=False)):
        if isinstance(row, csv.Error) and "field limit" in str(row):
            raise file.too_long(span.start)
        if isinstance(row, csv.Error) and str(row) == TOO_WIDE:
            raise UserError(
                f"{file.path}, line {span.start}: {TOO_WIDE}. Quote the text, or set delim."
            )
        yield span.start, row
        if len(span) > 1 and (isinstance(row, csv.Error) or len(row) != width) and file.skipped:
            lines, passed = (
                [text for _, text in islice(again, span.start - passed, span[-1] - passed)],
                span[-1],
            )
            if _share_of_rows(dialect, lines, width) > 0.5:
                for line, text in zip(span[1:], lines, strict=True):
                    yield from ((line, one) for _, one in dialect.rows([text]))
        elif (
            len(span) > MANY_LINES
            and width > 1
            and isinstance(row, list)
            and "quote" not in file.doubts
        ):
            inner = max(row, key=len).split("\n", 200)[1:200]
            if _share_of_rows(dialect, inner, width) > 0.9:
                file.doubts["quote"] = (
                    f"has a quoted field from line {span.start} to {span[-1]} whose lines look like rows. They are "
                    "read as one text; if that is wrong, mend the quote."
                )


def _share_of_rows(dialect: Dialect, lines: list[str], width: int) -> float:
    rows = [row for line in lines[:200] for _, row in dialect.rows([line])]
    return sum(isinstance(row, list) and len(row) == width for row in rows) / max(len(rows), 1)


def _is_header(file: InputFile, first: list[str], others: list[list[str]]) -> bool:
    """Where nothing tells the first row from the others, it is taken as a header, and the user is told."""
    wanted = file.reading.text_key
    if _names(first, "text"):
        return True
    if _is_data(first) or (wanted and wanted.isdecimal() and not _names(first, wanted)):
        return False
    if wanted or _names(first, *USUAL_NAMES):
        return True
    columns = list(
        zip(first, zip(*(row for row in others if row != first), strict=True), strict=False)
    )
    if any(name.strip() and values.count(name) > 1 for name, values in columns):
        return False
    for name, values in columns:
        if all(NUMBER.fullmatch(value) for value in values) or (
            " " not in name and all(" " in v for v in values)
        ):
            return True
    file.doubts["header"] = (
        f"has {first!r:.100} as its first row, which is taken as a header and left out. If it is text, set text_key "
        "to the column's number, counted from 1; if not, to its name."
    )
    return True


def is_table(file: InputFile) -> bool:
    """For a file whose name does not tell: most rows fit `delim`, or fit a header that names a text column."""
    if file.reading.delim:
        return _fit(file, Dialect(file.reading.delim), file.head).share > 0.5
    return any(_fit(file, Dialect(separator), file.head).names_text for separator in SEPARATORS)


def _dialect(file: InputFile, sample: str) -> Dialect:
    declared = re.match(r'"?sep=(.)"?\n', sample)  # Excel's hint
    if chosen := file.reading.delim or (declared and declared[1]):
        dialect = Dialect(chosen)
    else:
        dialect = max(
            map(Dialect, (ONE_COLUMN, *SEPARATORS)), key=lambda dialect: _fit(file, dialect, sample)
        )
    if dialect.separator != "\t" and (dialect.separator != ONE_COLUMN or file.suffix != ".tsv"):
        return dialect

    # In many TSV files a quote is an ordinary character, and reading it as CSV's would merge rows.
    def sound_rows(dialect: Dialect) -> int:
        widths = [len(row) for _, row in dialect.sample(sample, None)]
        if dialect.separator == ONE_COLUMN:
            return -widths.count(0)
        return 2 * max(Counter(filter(None, widths)).values(), default=0) - len(widths)

    return max(dialect, replace(dialect, quoted=False), key=sound_rows)


class Fit(NamedTuple):
    """How well a separator explains a sample, in order of weight."""

    names_text: bool  # a header names a text column, and most rows have one width
    has_header: bool
    share: float  # of the rows that have the usual width


def _fit(file: InputFile, dialect: Dialect, sample: str) -> Fit:
    rows = [row for _, row in dialect.sample(sample) if row]
    width = _usual_width(rows)
    header = next(
        (at for at, row in enumerate(rows[:MAX_TITLE_ROWS]) if _is_text_header(file, row, width)),
        None,
    )
    if dialect.separator == ONE_COLUMN:
        return Fit(header is not None, False, 0.5)
    if width < 2:
        return Fit(False, False, 0)
    share = sum(len(row) == width for row in rows[header:]) / len(rows[header:])
    first_wide = next(row for row in rows if len(row) > 1)
    return Fit(
        header is not None and share > 0.5, header is not None or not _is_data(first_wide), share
    )


def _header(
    file: InputFile, dialect: Dialect, rows: list[tuple[int, list[str]]]
) -> tuple[int, list[str]]:
    """The table's first row. A title above it has fewer cells, or is one cell padded with empty ones."""
    width = _usual_width([row for _, row in rows])
    wide = [(line, row) for line, row in rows[:MAX_TITLE_ROWS] if len(row) >= min(width, 2)]
    if not wide:
        deque(_rows(file.anew(), dialect, width), 0)  # which names a row that is past a limit
        raise UserError(
            f"{file.path} has no full row in its first {MAX_TITLE_ROWS}. Set delim or data_format."
        )
    named = [(line, row) for line, row in wide if _is_text_header(file, row, width)]
    full = [
        (line, row) for line, row in wide if len(row) >= width and _filled(row) >= min(width, 2)
    ][:1]
    if full and _is_data(full[0][1]):
        full = []
    elif (
        full
    ):  # below a plausible header, a cell that says "article" is more likely a value than a name
        named = [
            (line, row)
            for line, row in named
            if line <= full[0][0] or _names(row, file.reading.text_key or "text")
        ]
    line, row = (named or full or wide)[0]
    return line, row if any(row[width:]) else row[:width]  # a trailing separator adds an empty cell


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in rows if row)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _column_names(header: list[str]) -> list[str]:
    """Empty and repeated names get their column's number, so that no column hides another."""
    names: list[str] = []
    for number, cell in enumerate(map(str.strip, header), 1):
        names.append(cell if cell and cell not in names else f"{cell}{number}")
    return names


def _is_text_header(file: InputFile, row: list[str], width: int) -> bool:
    wide_enough = len(row) >= min(width, 2) and 2 * _filled(row) >= width
    return (
        wide_enough
        and _names(row, file.reading.text_key or "text", *TEXT_NAMES)
        and not _is_data(row)
    )


def _names(row: list[str], *names: str) -> bool:
    return any(
        cell.strip().casefold() == name.casefold()
        for cell in row
        if len(cell) < 200
        for name in names
    )


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_data(row: list[str]) -> bool:
    """Names of columns are short, and are neither numbers nor sentences."""
    return any(
        len(cell) > 60
        or len(cell.split()) > 6
        or re.search(r"^[-\d.]+$|\s.*\w\w\w ?[.!]$|。", cell)
        for cell in row
    )
