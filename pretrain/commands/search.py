"""`search`: the passages of some documents that best match a query."""

import re
import textwrap
from pathlib import Path
from typing import Any

from pretrain.commands.arguments import add_flags, print_json
from pretrain.commands.usage import command_parser

SHOWN_SETTINGS = ("text_key", "text_layout", "encoding", "delim", "sheet", "device", "cache_dir")
WIDTH = 100


def main(words: list[str]) -> None:
    parser = command_parser("search", "Find the passages that match a query.", json_flag=True)
    parser.usage = "%(prog)s MODEL QUERY [--in DOCUMENTS] [--top K] [--json]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, an embedder's folder or hub name, or an ONNX export")
    add("query", metavar="QUERY", help="what to look for, in quotes")
    add(
        "--in",
        dest="documents",
        nargs="+",
        metavar="DOCUMENTS",
        help="files, folders or globs (by default the run's own)",
    )
    add("--top", type=int, default=10, metavar="K", help="how many passages to print (10)")
    add_flags(parser, SHOWN_SETTINGS, "Reading and running")
    options = vars(parser.parse_args(words))
    query, top, as_json = options.pop("query"), options.pop("top"), options.pop("json")

    from pretrain.serving.search import Searcher, check_query

    check_query(query, top)
    hits = Searcher(**options).search(query, top)
    if as_json:
        print_json(hits)
    else:
        print("\n\n".join(_format(rank, hit) for rank, hit in enumerate(hits, 1)) or "No match.")


def _format(rank: int, hit: dict[str, Any]) -> str:
    file, here = Path(hit["file"]), Path.cwd()
    place = [str(file.relative_to(here) if file.is_relative_to(here) else file)]
    place += [f"{key} {hit[key]}" for key in ("page", "id") if hit[key] is not None]
    title = _printable(f"{rank}. {', '.join(place)} (score {hit['score']:.2f})")
    text = textwrap.fill(_printable(hit["text"]), WIDTH - 3)
    return f"{title}\n{textwrap.indent(text, '   ')}"


def _printable(text: str) -> str:
    """Replace control characters, with which a document could send commands to the terminal."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
