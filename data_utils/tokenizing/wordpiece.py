"""Training a WordPiece vocabulary that is the same every time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_utils.support.errors import UserError
from data_utils.tokenizing.stock import USUAL_NAMES
from data_utils.tokenizing.tokenizer import write_tokenizer
from data_utils.tokenizing.words import count_words, train_on_counts

ROLES = {role: names[0] for role, names in USUAL_NAMES.items()}
MIN_VOCAB_SIZE = 50
MAX_WORD_CHARS = 100  # WordPiece makes a longer word one unknown token


def train_wordpiece(texts: Iterable[str], vocab_size: int, folder: Path) -> None:
    """Write an uncased tokenizer of at most `vocab_size` tokens into `folder`."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    check_size(vocab_size, MIN_VOCAB_SIZE)
    normalizer = normalizers.BertNormalizer(lowercase=True, strip_accents=False)
    splitter = pre_tokenizers.BertPreTokenizer()
    words = count_words(texts, normalizer, splitter)
    # Accents, tones and vowel signs tell words apart. If there are none, `é` is better read as `e` than as unknown.
    stripping, letters = normalizers.BertNormalizer(lowercase=True), set("".join(words))
    has_marks = any(stripping.normalize_str(letter).strip() != letter for letter in letters)

    vocab = learn_wordpiece(words, vocab_size, list(ROLES.values()))
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=ROLES["unk_token"]))
    tokenizer.normalizer = normalizer if has_marks else stripping
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"])
    )
    tokenizer.add_special_tokens(list(ROLES.values()))
    marks = {"strip_accents": False} if has_marks else {}
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True, **marks, **ROLES}
    write_tokenizer(tokenizer.to_str(pretty=True), config, folder)


def check_size(vocab_size: int, least: int) -> None:
    if vocab_size < least:
        raise UserError(
            f"vocab_size is {vocab_size}, too small for an alphabet. Set it to {least} or more."
        )


def learn_wordpiece(
    words: Counter[str], vocab_size: int, controls: Sequence[str]
) -> dict[str, int]:
    from tokenizers import models, trainers

    words = Counter({word: count for word, count in words.items() if len(word) <= MAX_WORD_CHARS})
    if not words:
        raise UserError("the corpus holds no text to train a tokenizer on.")
    # The trainer numbers single characters in the order of a hash table, and breaks ties between merges by those
    # numbers. Handing it the alphabet ready numbered, as special tokens, takes the chance out.
    alphabet = _alphabet(words, room=(vocab_size - len(controls)) * 3 // 4)
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*controls, *sorted(alphabet)],
        show_progress=False,
    )
    spelt = ((word, count) for word, count in words.items() if alphabet.issuperset(_letters(word)))
    return dict(train_on_counts(models.WordPiece(), trainer, spelt).get_vocab())


def _alphabet(words: Counter[str], room: int) -> set[str]:
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for letter in _letters(word):
            counts[letter] += count
    # `x` is counted wherever `##x` is, and wins a tie, so no `##x` is kept without it.
    return set(sorted(counts, key=lambda letter: (-counts[letter], len(letter), letter))[:room])


def _letters(word: str) -> list[str]:
    return [*word, *(f"##{letter}" for letter in word[1:])]
