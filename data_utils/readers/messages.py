"""Wording that the readers' messages share."""

from collections.abc import Iterable

NOT_CALCULATED = (
    "holds a formula that was saved without its result. Open the workbook in Excel or "
    "LibreOffice, and save it again"
)


def list_names(names: Iterable[object], most: int = 20) -> str:
    """Join names with commas. Those after the first `most` are counted, and not shown."""
    shown = [str(name) for name in names]
    # Only a cell of prose is this long.
    listed = ", ".join(name if len(name) <= 80 else f"{name[:77]}..." for name in shown[:most])
    return f"{listed} and {len(shown) - most:,} more" if len(shown) > most else listed
