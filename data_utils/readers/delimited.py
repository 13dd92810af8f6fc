"""Read CSV and TSV files.

Comma, tab, semicolon and bar are detected as separators. A TSV file is read with or without CSV
quoting, whichever gives more rows of the right width.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from data_utils.readers import reading
from data_utils.readers.header import SAMPLE_ROWS, Cells, find_header, is_blank, names_text
from data_utils.readers.reading import InputFile
from data_utils.support.errors import UserError

SEPARATORS = ",\t;|"
ONE_COLUMN = "\x1f"  # No text holds this separator, so the commas in a lone column stay text.
FENCE = re.compile(r"```\w*\s*")  # It surrounds a table that was pasted from Markdown.
SPACED_HEADER = re.compile(r'("?[\w.#-]+( \w+)?"?[,;|\t] )+[^,;|\t\n]*\n')
MAX_FIELDS = 100_000  # In one row. A field costs far more memory than its separator.
SAMPLE_CHARS = 1 << 21
ONE_COLUMN_SCORE = 0.1  # In clevercsv's measure, where a row of two columns scores 0.5.
MANY_LINES = 10


class Dialect(NamedTuple):
    separator: str
    quoted: bool = True  # In many TSV files a quotation mark is an ordinary character.
    skips_spaces: bool = True  # Those that follow a separator.

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, Cells | csv.Error]]:
        """Yield the line on which each row begins, with its cells or its error."""
        csv.field_size_limit(max(csv.field_size_limit(), reading.MAX_RECORD_CHARS))
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=self.skips_spaces,
        )
        while True:
            line = reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield line, error

    def sample(self, text: str) -> list[Cells]:
        """Return the rows of a text that can be parsed."""
        return [row for _, row in self.rows(text.split("\n")) if isinstance(row, list)]


def dialect_of(file: InputFile) -> Dialect:
    """Return the separator that clevercsv finds most consistent, and the quoting that fits it."""
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    sample = re.sub(r'(?m)\0|^ *\n|(?<=[,;|]) +(?=")', "", file.head)
    hint = re.match(r'"?sep=(.)"?\n', file.head)  # Excel reads this line too.
    separators = file.reading.delim or (hint[1] if hint else SEPARATORS)
    scores = {
        (separator, quote): pattern_score(
            sample, SimpleDialect(separator, quote, ""), ONE_COLUMN_SCORE if quote else 0
        )
        for separator in separators
        for quote in (['"', ""] if separator == "\t" else ['"'])
    }
    separator, _ = max(scores, key=scores.__getitem__)
    dialect = Dialect(separator, True, not file.verbatim or bool(SPACED_HEADER.match(file.head)))
    width = _width(file, dialect)
    if width == 1:
        dialect = dialect._replace(separator=ONE_COLUMN)
    if dialect.separator != "\t" and (width > 1 or file.suffix != ".tsv"):
        return dialect
    with file.open_text() as stream:
        lines = stream.read(SAMPLE_CHARS).split("\n")[:-1]

    def sound_rows(dialect: Dialect) -> int:
        widths = [
            len(row) if isinstance(row, list) else -1 for _, row in dialect.rows(lines) if row
        ]
        return widths.count(width) * (width > 1) - (len(widths) - widths.count(width))

    return max(dialect, dialect._replace(quoted=False), key=sound_rows)


def is_table(file: InputFile) -> bool:
    """For a file whose name does not tell: most rows fit `delim` or a header that names a text."""
    top = file.head.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    cells = (re.split(f'"?[{SEPARATORS}] *"?', line[:2000].strip('"')) for line in top)
    is_named = any(len(row) > 1 and names_text(row, file.reading.text_key) for row in cells)
    if not is_named and not file.reading.delim:
        return False
    dialect = dialect_of(file)
    widths = [len(row) for row in dialect.sample(file.head) if row]
    return dialect.separator != ONE_COLUMN and 2 * widths.count(_width(file, dialect)) > len(widths)


def _width(file: InputFile, dialect: Dialect) -> int:
    rows = dialect.sample(file.head)[:SAMPLE_ROWS] or [[]]
    return len(rows[find_header(rows, file.reading.text_key)[0]])


def delimited_rows(file: InputFile) -> Iterator[tuple[int, Cells]]:
    """Yield the rows that can be parsed, without blank lines at the end. Others are bad records."""
    dialect = dialect_of(file)
    held: list[str] = []  # The lines of the row that is being parsed.
    is_fenced = file.head.startswith("```")

    def bounded_lines() -> Iterator[str]:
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
            yield "" if is_fenced and FENCE.fullmatch(text) else text

    blank_lines: list[tuple[int, Cells]] = []
    for line, row in dialect.rows(bounded_lines()):
        if isinstance(row, csv.Error):
            file.bad_record(line, f"a quoted field is cut off or holds a lone quote ({row})")
            # A quote that is never closed has swallowed the rows below it.
            for number, text in enumerate(held[1:], line + 1):
                yield from ((number, cells) for cells in dialect.sample(text.rstrip("\r\n")))
        elif len(held) > MANY_LINES and _holds_rows(dialect, row):
            file.bad_record(line, "a quoted field runs over lines that look like rows")
        elif len(row) < 2 and is_blank(row) and '"' not in held[0]:
            blank_lines.append((line, row))
        else:
            _check_width(file, len(row), line)
            yield from [*blank_lines, (line, row)]
            blank_lines.clear()
        held.clear()


def _check_width(file: InputFile, fields: int, line: int) -> None:
    if fields > MAX_FIELDS:
        raise UserError(
            f"{file.path}, line {line}: a row has more than the limit of {MAX_FIELDS:,} fields. "
            "Quote the text, or set delim."
        )


def _holds_rows(dialect: Dialect, row: Cells) -> bool:
    """Return whether a cell's lines are as wide as the row, as between two stray quotes."""
    lines = max(row, key=len).split("\n", 200)[1:200]
    alike = sum(line.count(dialect.separator) + 1 == len(row) for line in lines)
    return len(row) > 1 and alike > max(0.9 * len(lines), MANY_LINES)
