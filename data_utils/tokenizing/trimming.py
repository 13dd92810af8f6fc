"""Drops the entries of a vocabulary that a corpus never uses.

The corpus is cut into the same pieces as before. Other text is still spelt, in shorter pieces.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_utils.tokenizing.tokenizer import BYTE_BPE, SENTENCEPIECE, Tokenizer, write_tokenizer

BYTE_ENTRY = re.compile("<0x[0-9A-F]{2}>")


def needed_ids(tokenizer: Tokenizer, used: Iterable[int]) -> list[int]:
    """The ids that are `used`, with the control tokens and all that spelling any text needs."""
    vocab = tokenizer.vocab()
    model = json.loads(tokenizer.backend.to_str())["model"]
    prefix = model.get("continuing_subword_prefix") or ""
    letters = {entry for entry in vocab if len(entry) == 1 and prefix + entry in vocab}
    kept = {*map(tokenizer.piece, [*used, *tokenizer.special_ids])}
    kept |= {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    for entry in vocab:
        text = entry.removeprefix(prefix)
        # A longer entry may be the only one that holds some rare character.
        if len(text) <= 1 or not letters.issuperset(text) or BYTE_ENTRY.fullmatch(entry):
            kept.add(entry)
    if tokenizer.kind == BYTE_BPE:
        kept = _with_their_parts(kept, model["merges"])
    return sorted(vocab[entry] for entry in kept)


def write_trimmed(tokenizer: Tokenizer, ids: Sequence[int], folder: Path) -> None:
    """Write the tokenizer with only these ids, numbered anew in their order."""
    new_ids = {old: new for new, old in enumerate(ids)}
    spec = json.loads(tokenizer.backend.to_str())
    model = spec["model"]
    if tokenizer.kind == SENTENCEPIECE:
        model["vocab"] = [entry for id_, entry in enumerate(model["vocab"]) if id_ in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        entries = model["vocab"].items()
        model["vocab"] = {entry: new_ids[id_] for entry, id_ in entries if id_ in new_ids}
    if tokenizer.kind == BYTE_BPE:
        merges = model["merges"]
        model["merges"] = [pair for pair in merges if "".join(pair) in model["vocab"]]
    for token in spec["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    _renumber(spec["post_processor"] or {}, new_ids)
    config = tokenizer.config()
    config.pop("added_tokens_decoder", None)  # It repeats tokenizer.json, by the old ids.
    write_tokenizer(json.dumps(spec), config, folder)


def _with_their_parts(entries: set[str], merges: Sequence[Sequence[str]]) -> set[str]:
    """BPE reaches an entry only by joining two shorter ones."""
    parts: dict[str, list[str]] = defaultdict(list)
    for pair in merges:
        parts["".join(pair)] += pair
    found = set(entries)
    waiting = list(entries)
    while waiting:
        new = set(parts[waiting.pop()]) - found
        found |= new
        waiting += new
    return found


def _renumber(processor: dict[str, Any], new_ids: Mapping[int, int]) -> None:
    """Change the ids of the control tokens that a post-processor puts around a text."""
    for inner in processor.get("processors", ()):
        _renumber(inner, new_ids)
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = [new_ids[id_] for id_ in token["ids"]]
    for role in processor.keys() & {"cls", "sep"}:
        text, id_ = processor[role]
        processor[role] = [text, new_ids[id_]]
