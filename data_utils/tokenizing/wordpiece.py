"""Train a WordPiece vocabulary deterministically."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import USUAL_NAMES
from data_utils.tokenizing.tokenizer import write_tokenizer
from data_utils.tokenizing.words import (
    MIN_DOCUMENTS,
    Text,
    WordCounts,
    split_words,
    train_on_counts,
)

ROLES = {role: names[0] for role, names in USUAL_NAMES.items()}
MIN_VOCAB_SIZE = 50
MAX_WORD_CHARS = 100  # WordPiece makes a longer word one unknown token


def train_wordpiece(text: Text, vocab_size: int, folder: Path) -> None:
    """Write an uncased tokenizer of at most `vocab_size` tokens into `folder`."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    check_size(vocab_size, MIN_VOCAB_SIZE)
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True, strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    words = WordCounts(text, lambda run: split_words(run, tokenizer))
    # Accents, tones and vowel signs tell words apart. If the text has none, `é` is better read as
    # `e` than as unknown.
    stripping = normalizers.BertNormalizer(lowercase=True)
    letters = set("".join(words.usage))
    has_marks = any(stripping.normalize_str(letter).strip() != letter for letter in letters)
    if not has_marks:
        tokenizer.normalizer = stripping

    vocab = learn_wordpiece(words, vocab_size, list(ROLES.values()))
    tokenizer.model = models.WordPiece(vocab, unk_token=ROLES["unk_token"])
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"])
    )
    tokenizer.add_special_tokens(list(ROLES.values()))
    marks = {"strip_accents": False} if has_marks else {}
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True, **marks, **ROLES}
    write_tokenizer(tokenizer.to_str(pretty=True), config, folder)


def check_size(vocab_size: int, minimum: int) -> None:
    if vocab_size < minimum:
        raise UserError(
            f"vocab_size is {vocab_size}, too small for an alphabet. Set it to {minimum} or more."
        )


def learn_wordpiece(words: WordCounts, vocab_size: int, specials: Sequence[str]) -> dict[str, int]:
    """Return the vocabulary: the special tokens, the alphabet, and then the learnt pieces."""
    from tokenizers import models, trainers

    counts = {
        word: count for word, count in words.for_training().items() if len(word) <= MAX_WORD_CHARS
    }
    # The trainer numbers single characters in hash table order, and breaks ties between merges by
    # those numbers. Passing the alphabet as special tokens makes it deterministic.
    alphabet = _alphabet(words, max_size=(vocab_size - len(specials)) * 3 // 4)
    given = [*specials, *sorted(alphabet)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=MIN_DOCUMENTS,
        special_tokens=given,
        show_progress=False,
    )
    encodable = {
        word: count for word, count in counts.items() if alphabet.issuperset(_letters(word))
    }
    trained = train_on_counts(models.WordPiece(), trainer, encodable).get_vocab()
    learnt = [
        entry
        for entry in sorted(trained, key=trained.get)[len(given) :]
        if words.is_common(entry.removeprefix("##"), begins_word=not entry.startswith("##"))
    ]
    return {entry: id_ for id_, entry in enumerate(given + learnt)}


def _alphabet(words: WordCounts, max_size: int) -> set[str]:
    counts: dict[str, float] = defaultdict(float)
    for word, used in words.usage.items():
        for letter in _letters(word) if len(word) <= MAX_WORD_CHARS else ():
            counts[letter] += used.weight
    # `x` is counted wherever `##x` is, and wins a tie, so no `##x` is kept without it.
    return set(sorted(counts, key=lambda letter: (-counts[letter], len(letter), letter))[:max_size])


def _letters(word: str) -> list[str]:
    return [*word, *(f"##{letter}" for letter in word[1:])]
