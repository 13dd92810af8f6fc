"""Training an uncased WordPiece vocabulary that is the same every time, in bounded memory."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_utils.support.errors import UserError
from data_utils.tokenizing.tokenizer import USUAL_NAMES

ROLES = {role: names[0] for role, names in USUAL_NAMES.items()}
MIN_VOCAB_SIZE = 50
MAX_WORDS = 1_000_000  # past this many different words, the rarer half is forgotten
MAX_WORD_CHARS = 100  # WordPiece makes a longer word one unknown token


def train_wordpiece(texts: Iterable[str], vocab_size: int, folder: Path) -> None:
    """Write a tokenizer of at most `vocab_size` tokens into `folder`."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    if vocab_size < MIN_VOCAB_SIZE:
        raise UserError(f"vocab_size is {vocab_size}, too small for an alphabet. Set it to {MIN_VOCAB_SIZE} or more.")
    normalizer, splitter = normalizers.BertNormalizer(lowercase=True), pre_tokenizers.BertPreTokenizer()
    words: Counter[str] = Counter()
    for run, count in _count_runs(texts):
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(run)):
            if len(word) <= MAX_WORD_CHARS:
                words[word] += count
    if not words:
        raise UserError("the corpus holds no text to train a tokenizer on.")

    vocab = _learn(words, vocab_size)
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=ROLES["unk_token"]))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter, decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"]))
    tokenizer.add_special_tokens(list(ROLES.values()))
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True, **ROLES}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _count_runs(texts: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Runs of text between spaces, counted first so that the slow normaliser sees each only once."""
    runs: Counter[str] = Counter()
    for text in texts:
        found = text.split()
        if len(text) > 20 * len(found):  # a script without spaces, whose runs never repeat
            yield text, 1
            continue
        runs.update(found)
        if len(runs) > MAX_WORDS:
            runs = Counter(dict(runs.most_common(MAX_WORDS // 2)))
    yield from runs.items()


def _learn(words: Counter[str], vocab_size: int) -> dict[str, int]:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    # The trainer numbers single characters in the order of a hash table, and breaks ties between merges by those
    # numbers. Handing it the alphabet ready numbered, as special tokens, takes the chance out.
    alphabet = _alphabet(words, room=(vocab_size - len(ROLES)) * 3 // 4)
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size, min_frequency=2, special_tokens=[*ROLES.values(), *sorted(alphabet)], show_progress=False
    )
    learner: Any = Tokenizer(models.WordPiece())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    spelt = ((word, count) for word, count in words.items() if alphabet.issuperset(_letters(word)))
    with _one_thread():
        learner.train_from_iterator(_repeated(spelt), trainer)
    return dict(learner.get_vocab())


def _alphabet(words: Counter[str], room: int) -> set[str]:
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for letter in _letters(word):
            counts[letter] += count
    # `x` is counted wherever `##x` is, and wins a tie, so no `##x` is kept without it.
    return set(sorted(counts, key=lambda letter: (-counts[letter], len(letter), letter))[:room])


def _letters(word: str) -> list[str]:
    return [*word, *(f"##{letter}" for letter in word[1:])]


def _repeated(words: Iterable[tuple[str, int]]) -> Iterator[str]:
    """The trainer takes text and not counts."""
    for word, count in words:
        for done in range(0, count, 1000):
            yield f"{word} " * min(count - done, 1000)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Once the library has started its threads, it prints a warning in every process that is forked later."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = before or "false"
    try:
        yield
    finally:
        if before is None:
            del os.environ["TOKENIZERS_PARALLELISM"]
