"""The demo corpus: the prose of Python's language reference and of its library's docstrings.

Source files are searched as text. Importing them would have side effects, and parsing them takes
ten times as long.
"""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from data_utils.readers.reading import Paragraph

PYTHON_DOCS = "builtin:python-docs"
DOCUMENT_CHARS = 2000  # This leaves enough documents to hold some out.
MIN_DOCUMENT_CHARS = 300
SKIPPED_FOLDERS = re.compile(
    r"tests?|(site|dist)-packages|idlelib|turtledemo|lib2to3|encodings|pydoc_data|config-.*|_.*"
)
DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
CODE = re.compile(r">>>|::=|[=*~-]{3}|\\|[{}|]|\w = |%s")


def python_docs() -> Iterator[Paragraph]:
    # Topics quote each other, and a duplicate could end up in both the training and validation
    # sets.
    seen: set[str] = set()
    for source in _sources():
        document: list[str] = []
        for block in re.split(r"\n\s*\n", source):
            paragraph = " ".join(block.split())
            if _is_prose(paragraph) and paragraph not in seen:
                seen.add(paragraph)
                document.append(paragraph)
                if sum(map(len, document)) > DOCUMENT_CHARS:
                    yield from ((at == 0, text) for at, text in enumerate(document))
                    document = []
        if len(document) > 1 and sum(map(len, document)) > MIN_DOCUMENT_CHARS:
            yield from ((at == 0, text) for at, text in enumerate(document))


def _sources() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from (topics[name] for name in sorted(topics))
    for path in _modules(Path(sysconfig.get_path("stdlib"))):
        yield "\n\n".join(DOCSTRING.findall(path.read_text(encoding="utf-8", errors="replace")))


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.is_dir() and not SKIPPED_FOLDERS.fullmatch(path.name):
            yield from _modules(path)


def _is_prose(paragraph: str) -> bool:
    if (
        paragraph.count(" ") < 3
        or not paragraph.endswith((".", ":", ".)", "?", "!"))
        or CODE.search(paragraph)
    ):
        return False
    return sum(map(str.isalpha, paragraph)) > 0.68 * len(paragraph)
