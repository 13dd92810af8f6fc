"""How an old tokenizer spells the tokens of a new one, which tells where their embeddings start."""

from data_utils.tokenizing.tokenizer import BYTE_BPE, SENTENCEPIECE, Tokenizer
from data_utils.tokenizing.words import split_words


def old_pieces(old: Tokenizer, new: Tokenizer, rows: int) -> list[list[int]]:
    """For each new id, the old ids below `rows` that spell its text; none if `old` cannot."""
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
        words = split_words(token, backend) if token in added else _as_old(token, old)
        spelt = (piece.id for word in words for piece in backend.model.tokenize(word))
        pieces[id_] = [piece for piece in spelt if piece != old.unk_id and piece < rows]
    return pieces


def _as_old(entry: str, old: Tokenizer) -> list[str]:
    """An entry in the old tokenizer's case and accents. It keeps its `##` or `▁`."""
    if old.kind == BYTE_BPE or not old.backend.normalizer:
        return [entry]
    mark = "▁" if old.kind == SENTENCEPIECE and entry.startswith("▁") else ""
    return (mark + old.backend.normalizer.normalize_str(entry.removeprefix(mark))).split()
