"""Remove the tokens that a corpus never uses from a vocabulary.

The corpus is tokenised as before. Other text can still be encoded, with shorter pieces.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_utils.tokenizing.tokenizer import BYTE_BPE, SENTENCEPIECE, Tokenizer, write_renumbered

BYTE_ENTRY = re.compile("<0x[0-9A-F]{2}>")


def needed_ids(tokenizer: Tokenizer, used: Iterable[int]) -> list[int]:
    """Return the `used` ids, the special tokens, and those needed to encode arbitrary text."""
    vocab = tokenizer.vocab()
    model = tokenizer.spec()["model"]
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
    """Write the tokenizer with only these ids, renumbered in order."""
    new_ids = {old: new for new, old in enumerate(ids)}
    spec = tokenizer.spec()
    model = spec["model"]
    if tokenizer.kind == SENTENCEPIECE:
        model["vocab"] = [entry for id_, entry in enumerate(model["vocab"]) if id_ in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        entries = model["vocab"].items()
        model["vocab"] = {entry: new_ids[id_] for entry, id_ in entries if id_ in new_ids}
    if tokenizer.kind == BYTE_BPE:
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    by_token = {tokenizer.piece(old): new for old, new in new_ids.items()}
    write_renumbered(spec, tokenizer.config(), by_token, folder)


def _with_their_parts(entries: set[str], merges: Sequence[Sequence[str]]) -> set[str]:
    """Add the tokens from which BPE merges these entries, recursively."""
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
