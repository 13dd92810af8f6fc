"""Split a new tokenizer's tokens with an old tokenizer, to initialise their embeddings."""

from data_utils.tokenizing.tokenizer import BYTE_BPE, SENTENCEPIECE, Tokenizer
from data_utils.tokenizing.words import split_words


def old_pieces(old: Tokenizer, new: Tokenizer, rows: int) -> list[list[int]]:
    """Return, for each new id, the old ids below `rows` that encode its text (possibly none)."""
    known = {token: id_ for token, id_ in old.vocab().items() if id_ < rows}
    known |= {
        token: known[old.roles[role]]
        for role, token in new.roles.items()
        if old.roles.get(role) in known
    }
    added = {token.content for token in new.backend.get_added_tokens_decoder().values()}
    pieces: list[list[int]] = [[] for _ in range(new.size)]
    for token, id_ in new.vocab().items():
        if token in known:
            pieces[id_] = [known[token]]
            continue
        backend = old.backend
        words = split_words(token, backend) if token in added else _normalize(token, old)
        old_ids = (piece.id for word in words for piece in backend.model.tokenize(word))
        pieces[id_] = [piece for piece in old_ids if piece != old.unk_id and piece < rows]
    return pieces


def _normalize(entry: str, old: Tokenizer) -> list[str]:
    """Apply the old tokenizer's normalisation to a token, keeping its `##` or `▁`."""
    if old.kind == BYTE_BPE or not old.backend.normalizer:
        return [entry]
    mark = "▁" if old.kind == SENTENCEPIECE and entry.startswith("▁") else ""
    return (mark + old.backend.normalizer.normalize_str(entry.removeprefix(mark))).split()
