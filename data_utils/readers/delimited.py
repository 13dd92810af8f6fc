"""Tables as people save them: any usual separator, and a title above the header or no header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from data_utils.readers import reading
from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "paragraph", "passage")
SEPARATORS = "\t,;|"
ONE_COLUMN = "\x1f"  # No text holds this separator, so a lone column's commas stay text.
FENCE = re.compile(r"```\w*\s*")  # It stands around a table that was pasted from Markdown.
# Names of columns are short, and are neither numbers nor sentences.
VALUE = re.compile(r"^[-\d.]+$|^.{61}|^\s*(\S+\s+){6}\S|\s.*\w\w\w ?[.!]$|。", re.DOTALL)
MAX_TITLE_ROWS = 20
MAX_FIELDS = 100_000  # In one row. A field costs far more memory than its separator.
SAMPLE_ROWS = 200
SAMPLE_CHARS = 1 << 21
SNIFFED_CHARS = 1 << 14
MANY_LINES = 10

Rows = Iterable[tuple[int, list[str]]]  # Each row's first line, and its cells.


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str] | csv.Error]]:
        """The line on which each row begins, with its cells or with what is wrong with it."""
        csv.field_size_limit(max(csv.field_size_limit(), reading.MAX_RECORD_CHARS))
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=True,
        )
        while True:
            line = reader.line_num + 1
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield line, error
            else:
                if _filled(row) and not FENCE.fullmatch(row[0]):
                    yield line, row

    def sample(self, text: str) -> list[list[str]]:
        """The rows of some text. A broken row has no cells."""
        rows = self.rows(text.split("\n"))
        return [row if isinstance(row, list) else [] for _, row in rows]


def read_delimited(file: InputFile) -> Iterator[tuple[int, dict[str, str]]]:
    return table_records(file, _rows(file, dialect_of(file)))


def is_table(file: InputFile) -> bool:
    """For a file whose name does not tell: most rows fit `delim`, or a header that names a text."""
    separator = file.reading.delim or _separator_of_header(file, SEPARATORS)
    if not separator:
        return False
    rows = Dialect(separator).sample(file.head)
    width = _usual_width(rows)
    return width > 1 and 2 * sum(len(row) in (0, width) for row in rows) > len(rows)


def dialect_of(file: InputFile) -> Dialect:
    declared = re.match(r'"?sep=(.)"?\n', file.head)  # This is Excel's hint.
    separator = (
        file.reading.delim
        or (declared[1] if declared else None)
        or _separator_of_header(file, SEPARATORS + ONE_COLUMN)
        or _sniffed_separator(file.head[:SNIFFED_CHARS])
    )
    if separator != "\t" and (separator != ONE_COLUMN or file.suffix != ".tsv"):
        return Dialect(separator)

    # In many TSV files a quote is an ordinary character, and reading it as CSV's would merge rows.
    with file.open_text() as stream:
        text = stream.read(SAMPLE_CHARS)

    def soundness(dialect: Dialect) -> int:
        rows = dialect.sample(text)
        rows = rows[:-1] if len(text) == SAMPLE_CHARS else rows  # The last may be cut off.
        if separator == ONE_COLUMN:
            return -rows.count([])
        return 2 * list(map(len, rows)).count(_usual_width(rows)) - len(rows)

    return max(Dialect(separator), Dialect(separator, quoted=False), key=soundness)


def _separator_of_header(file: InputFile, separators: str) -> str | None:
    """The first of them by which one of the first lines is a header that names a text column."""
    top = "\n".join(file.head.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS])
    for separator in separators:
        for row in Dialect(separator).sample(top):
            if (len(row) > 1 or separator == ONE_COLUMN) and names_text(file, row):
                return separator
    return None


def _sniffed_separator(text: str) -> str:
    # The sniffer is misled by lists in cells, so a header that fits every row goes first.
    for separator in SEPARATORS:
        header, *rows = Dialect(separator).sample(text) or [[]]
        is_even = all(len(row) == len(header) for row in rows[:-1] or rows)
        if len(header) > 1 and is_even and not _holds_values(header):
            return separator

    import clevercsv

    sniffed = clevercsv.Sniffer().sniff(text, delimiters=SEPARATORS)
    separator = sniffed.delimiter if sniffed and sniffed.delimiter else ONE_COLUMN
    return separator if _usual_width(Dialect(separator).sample(text)) > 1 else ONE_COLUMN


def _rows(file: InputFile, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """The rows that can be parsed. The others are bad records."""
    held: list[str] = []  # The lines of the row that is being parsed.

    def watched_lines() -> Iterator[str]:
        length = fields = 0
        for number, text in file.lines(checked=False):
            if not held:
                length = fields = 0
            held.append(text)
            length += len(text)
            fields += text.count(dialect.separator)
            file.check_length(length, number + 1 - len(held))
            # Quoted separators count here too, so this only bounds the memory that parsing takes.
            _check_width(file, fields // 100, number + 1 - len(held))
            yield text

    for line, row in dialect.rows(watched_lines()):
        if isinstance(row, list):
            _check_width(file, len(row), line)
            if len(held) > MANY_LINES and _holds_rows(dialect, row):
                file.bad_record(line, "a quoted field runs over lines that look like rows")
            else:
                yield line, row
        else:
            file.bad_record(line, f"a quoted field is cut off or holds a lone quote ({row})")
            # A quote that is never closed has swallowed the rows below it.
            for offset, text in enumerate(list(filter(str.strip, held))[1:], 1):
                yield from ((line + offset, one) for one in dialect.sample(text))
        held.clear()


def _check_width(file: InputFile, fields: int, line: int) -> None:
    if fields > MAX_FIELDS:
        raise UserError(
            f"{file.path}, line {line}: a row has more than the limit of {MAX_FIELDS:,} fields. "
            "Quote the text, or set delim."
        )


def _holds_rows(dialect: Dialect, row: list[str]) -> bool:
    """Whether a cell's lines are as wide as the row, as between two stray quotes."""
    lines = max(row, key=len).split("\n", SAMPLE_ROWS)[1:SAMPLE_ROWS]
    alike = sum(line.count(dialect.separator) + 1 == len(row) for line in lines)
    return len(row) > 1 and alike > max(0.9 * len(lines), MANY_LINES)


def table_records(file: InputFile, rows: Rows) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header, by the names of its columns. With no header they are 1, 2, ..."""
    rows = iter(rows)
    sample = list(islice(rows, MAX_TITLE_ROWS + MANY_LINES))
    if not sample:
        return
    start = _first_row(file, [row for _, row in sample])
    first_line, header = sample[start]
    if _is_header(file, header, [row for _, row in sample[start + 1 :]]):
        # A separator at the end of the header alone adds no column.
        width = _usual_width([row for _, row in sample])
        names = _column_names(header if _filled(header[width:]) else header[:width])
    else:
        names = _column_names([""] * len(header))
        header = []

    for line, row in chain(sample[start:], rows):
        if row == header:  # Files that were joined repeat their header.
            continue
        if len(row) < len(names) or _filled(row[len(names) :]):
            cause = f"{len(row)} field(s), where line {first_line} has {len(names)}"
            file.bad_record(line, cause, "Quote fields that hold the separator, or set delim")
        elif file.decodable("".join(row), line):
            yield line, dict(zip(names, row, strict=False))


def _first_row(file: InputFile, rows: list[list[str]]) -> int:
    """The index of the table's first row. A title above it has fewer cells, or empty ones."""
    width = _usual_width(rows)
    top = rows[:MAX_TITLE_ROWS]
    wide = [at for at, row in enumerate(top) if len(row) >= min(width, 2)] or [0]
    full = [at for at in wide if len(top[at]) >= width and _filled(top[at]) >= min(width, 2)]
    named = [at for at in wide if names_text(file, top[at]) and 2 * _filled(top[at]) >= width]
    if full and not _holds_values(top[full[0]]):
        # Below a plausible header, a cell that says "article" is more likely a value than a name.
        wanted = file.reading.text_key or "text"
        named = [at for at in named if at <= full[0] or _names(top[at], wanted)]
        return (named or full)[0]
    return (named or wide)[0]


def _is_header(file: InputFile, first: list[str], others: list[list[str]]) -> bool:
    wanted = file.reading.text_key or "text"
    if _names(first, "text", wanted):
        return True
    if _holds_values(first) or wanted.isdecimal():
        return False
    recurs = any(
        name.strip() and sum(row[at : at + 1] == [name] for row in others if row != first) > 1
        for at, name in enumerate(first)
    )
    # A phrase above phrases like it is text, and costs little if it was a name after all.
    is_phrase = all(" " in name for name in first) and not any(map(_holds_values, others))
    return not recurs and not is_phrase


def _column_names(header: list[str]) -> list[str]:
    """Empty and repeated names get their column's number, so that no column hides another."""
    names: list[str] = []
    for number, cell in enumerate(map(str.strip, header), 1):
        names.append(cell if cell and cell not in names else f"{cell}{number}")
    return names


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in rows if row)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def names_text(file: InputFile, row: list[str]) -> bool:
    return _names(row, file.reading.text_key or "text", *TEXT_NAMES) and not _holds_values(row)


def _names(row: list[str], *names: str) -> bool:
    cells = {cell.strip().casefold() for cell in row if len(cell) < 200}
    return any(name.casefold() in cells for name in names)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _holds_values(row: list[str]) -> bool:
    return any(map(VALUE.search, row))
