"""Train a tokenizer on new text, with the algorithm, casing and special tokens of another.

A new WordPiece tokenizer keeps accents and vowel signs, even if the old one strips them.
"""

import io
import json
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import BYTE_BPE, WORDPIECE, Tokenizer, write_renumbered
from data_utils.tokenizing.wordpiece import MIN_VOCAB_SIZE, check_size, learn_wordpiece
from data_utils.tokenizing.words import (
    MIN_DOCUMENTS,
    Text,
    WordCounts,
    split_words,
    train_on_counts,
)

BYTES = 256


def train_like(old: Tokenizer, text: Text, vocab_size: int, folder: Path) -> None:
    """Train a tokenizer of at most `vocab_size` tokens, deterministically, into `folder`."""
    import tokenizers

    # Special tokens at the start keep their ids, which some transformers classes rely on.
    specials = list(map(old.piece, old.special_ids))
    check_size(
        vocab_size,
        len(specials) + BYTES if old.kind == BYTE_BPE else max(MIN_VOCAB_SIZE, 2 * len(specials)),
    )
    spec, config = old.spec(), old.config()
    if old.kind == WORDPIECE and "strip_accents" in (spec["normalizer"] or {}):
        # In many languages, accents and vowel signs tell words apart.
        spec["normalizer"]["strip_accents"] = config["strip_accents"] = False
    splitting = tokenizers.Tokenizer.from_str(json.dumps(spec))
    words = WordCounts(text, lambda run: split_words(run, splitting))

    if old.kind == WORDPIECE:
        spec["model"] |= {
            "vocab": learn_wordpiece(words, vocab_size, specials),
            "continuing_subword_prefix": "##",
        }
    elif old.kind == BYTE_BPE:
        spec["model"] |= _learn_byte_bpe(words, vocab_size, specials)
    else:
        entries = [[special, 0.0] for special in specials] + _learn_unigram(
            words, vocab_size - len(specials), specials
        )
        unknown = None if old.unk_id is None else old.special_ids.index(old.unk_id)
        spec["model"] |= {"vocab": entries, "unk_id": unknown, "byte_fallback": False}

    ids = {special: id_ for id_, special in enumerate(specials)}
    write_renumbered(spec, config, ids, folder)


def _learn_byte_bpe(words: WordCounts, vocab_size: int, specials: list[str]) -> dict[str, Any]:
    from tokenizers import models, pre_tokenizers, trainers

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=MIN_DOCUMENTS,
        special_tokens=specials,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    trained = train_on_counts(models.BPE(), trainer, words.for_training())
    model = json.loads(trained.to_str())["model"]
    # Both halves of a common entry are common too, so every kept merge keeps its inputs.
    entries = [
        entry
        for entry in sorted(model["vocab"], key=model["vocab"].get)
        if len(entry) == 1 or entry in specials or words.is_common(entry)
    ]
    vocab = {entry: id_ for id_, entry in enumerate(entries)}
    return {"vocab": vocab, "merges": [pair for pair in model["merges"] if "".join(pair) in vocab]}


def _learn_unigram(words: WordCounts, size: int, specials: list[str]) -> list[list[Any]]:
    """Return [piece, score] pairs. This uses sentencepiece, whose trainer is deterministic."""
    import sentencepiece

    stored = io.BytesIO()
    lines = (
        f"{word.removeprefix('▁')}\t{count}"
        for word, count in sorted(words.for_training().items())
        if word != "▁"
    )
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            input_format="tsv",
            model_writer=stored,
            vocab_size=size + 1,  # Its own unknown token is left out below.
            hard_vocab_limit=False,
            bos_id=-1,
            eos_id=-1,
            normalization_rule_name="identity",
            character_coverage=0.99995,
            max_sentence_length=1 << 20,
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UserError(
            f"no tokenizer of this vocab_size can be trained on the corpus. Raise it. ({error})"
        ) from None
    trained = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue())
    entries = ((trained.id_to_piece(id_), trained.get_score(id_)) for id_ in range(1, len(trained)))
    return [
        [piece, score]
        for piece, score in entries
        if piece not in specials and (len(piece) == 1 or words.is_common(piece))
    ]
