"""Find the header of a CSV file or a sheet, and turn the rows below it into records.

A title, empty rows and Excel's `sep=` line may come first. The header is the first row that fills
the columns or names a text column, and is never below a row of sentences. A first row that has a
number or a sentence is data, and the columns are then named 1, 2 and so on.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from data_utils.readers.cells import each_of, is_prose, match_keys
from data_utils.readers.reading import InputFile, Record

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "paragraph", "passage")
HEADER_NAMES = (*TEXT_NAMES, "message", "comment", "review", "feedback", "description")
LABEL_NAMES = each_of("id label labels class category target score")
# Column names are short, and are neither numbers nor sentences.
VALUE = re.compile(r"^[-\d.]+$|^.{61}|^\s*(\S+\s+){6}\S|\s.*\w\w\w ?[.!]$|。", re.DOTALL)
NUMBER_OR_DATE = re.compile(r"[-+]?\d[-+\d\s:/.,TZ]*")
SAMPLE_ROWS = 50

Cells = list[str]


def table_records(
    file: InputFile, rows: Iterable[tuple[int, Cells]]
) -> Iterator[tuple[int, Record]]:
    """Yield each numbered row below the header as a record. Empty rows are yielded too.

    Without a header, the columns are named 1, 2 and so on. `file.header` is set to the header's
    own cells, by column name.
    """
    rows = iter(rows)
    top = list(islice(rows, SAMPLE_ROWS))
    start, has_header = find_header([cells for _, cells in top], file.reading.text_key)
    first_line, first = top[start] if top else (1, [])
    file.header = _column_names(first if has_header else [""] * len(first), has_header)
    if not all(is_blank(cells) for _, cells in top[:start]):
        file.notes.append(f"what stands above line {first_line} is taken as a title")
    names = list(file.header)
    # A separator at the end of the header alone adds no column that rows must have.
    required = max((at for at, name in enumerate(file.header.values(), 1) if name), default=0)
    for line, cells in chain(top[start + has_header :], rows):
        if not is_blank(cells[len(names) :]) or (len(cells) < required and not is_blank(cells)):
            file.ragged_row(line, f"{len(cells)} field(s), where line {first_line} has {required}")
        elif file.decodable("".join(cells), line):
            yield line, dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def find_header(rows: Sequence[Cells], text_key: str | None) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header.

    The table starts at the first row that fills its columns, or that names a text column. Rows
    above it are a title. A later row is the header only if the rows above it cannot be data.
    """
    filled = [{at for at, cell in enumerate(row) if cell.strip()} for row in rows]
    body = [columns for columns in filled if columns]
    body = body[len(body) // 2 :]
    counts = Counter(chain(*body))
    usual = {column for column, count in counts.items() if 2 * count > len(body)}
    # pandas leaves the name of its index, the first column, empty.
    full = [
        at
        for at, columns in enumerate(filled)
        if columns and usual - {0} <= columns and (columns != {0} or len(counts) == 1)
    ]
    first = full[0] if full else 0
    # Comments, Excel's sep= line, and a lone cell above an empty row are titles in any table.
    is_remark = [
        len(columns) < 2 and (not columns or not following or row[0].startswith(("# ", "sep=")))
        for row, columns, following in zip(rows, filled, [*filled[1:], {0}], strict=False)
    ]
    for at, row in enumerate(rows):
        is_lone = at < first and len(filled[at]) == 1
        is_title = is_lone and (is_remark[at] or names_text(rows[first], text_key))
        may_start = names_text(row, text_key) and 2 * len(filled[at]) >= len(usual) and not is_title
        if may_start and (at <= first or is_remark[at - 1] or match_keys(row, LABEL_NAMES)):
            return at, _is_header(row, rows[at + 1 :], text_key)
        if at >= first and any(map(is_prose, row)) and not (is_remark[at] and all(is_remark[:at])):
            break
    # A header may leave some columns unnamed, so the row above the first full one is tried too.
    for at in [first, first - 1] if first and len(filled[first - 1]) > 1 else full[:1]:
        if _is_header(rows[at], rows[at + 1 :], text_key):
            return at, True
    return next((at for at, row in enumerate(rows) if len(row) >= len(rows[first])), 0), False


def names_text(row: Cells, text_key: str | None) -> bool:
    """Return whether a row looks like a header that names a text column."""
    names = [(name,) for name in (text_key or "text", *HEADER_NAMES)]
    return not _holds_values(row) and bool(match_keys(row, names))


def is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def _is_header(row: Cells, below: Sequence[Cells], text_key: str | None) -> bool:
    below = [cells for cells in below if cells != row and not is_blank(cells)]
    columns = [[cells[at] for cells in below if at < len(cells)] for at in range(len(row))]
    named = [(name, cells) for name, cells in zip(row, columns, strict=True) if name.strip()]
    recurs = any(cells.count(name) > 1 for name, cells in named)
    if (text_key or "").isdecimal():
        return False
    if match_keys([cell[:500] for cell in row], [(text_key or "text",), ("text",)]):
        return not (recurs and _holds_values(row))
    if _holds_values(row):
        # A survey's questions are long, but they stand above columns of numbers or dates.
        return not recurs and any(
            len(cells) > 2 and all(map(NUMBER_OR_DATE.fullmatch, cells))
            for name, cells in named
            if not re.search(r"\d", name)
        )
    # A phrase above similar phrases is text.
    is_phrase = all(" " in name.strip() for name in row) and not any(map(_holds_values, below))
    return not recurs and not is_phrase


def _column_names(header: Cells, has_header: bool) -> dict[str, str]:
    """Map a unique name for each column to its header cell. Unnamed columns get their number."""
    names: dict[str, str] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip() or str(number)
        while name in names:
            name += f" ({number})"
        names[name] = cell if has_header else name
    return names


def _holds_values(row: Cells) -> bool:
    return any(VALUE.search(cell.strip()) for cell in row)
