"""The stock side of verdict.py, which runs it as `python verdict_stock.py WORK.json FOLDER`."""

import json
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import transformers

BATCH_SIZE, ROW_TOKENS, LR = 32, 128, 1e-3  # Of the pretraining.
IGNORED = -100


def trainer(
    model: Any, collator: Any, sets: dict[str, Any], folder: Path, **settings: Any
) -> transformers.Trainer:
    quiet: dict[str, Any] = {"logging_strategy": "no", "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        str(folder), save_strategy="no", warmup_steps=0.1, weight_decay=0.01, **quiet, **settings
    )
    return transformers.Trainer(model, arguments, collator, sets["train"], sets.get("dev"))


def run_mlm(work: dict[str, Any], tokenizer: Any, folder: Path) -> None:
    def in_full_rows(batch: Any) -> dict[str, list[list[int]]]:
        encoded = tokenizer(batch["text"], return_special_tokens_mask=True)
        joined = {name: list(chain.from_iterable(rows)) for name, rows in encoded.items()}
        starts = range(0, len(joined["input_ids"]) - ROW_TOKENS + 1, ROW_TOKENS)
        return {name: [ids[at : at + ROW_TOKENS] for at in starts] for name, ids in joined.items()}

    corpus = Path(work["corpus"])
    files = sorted(corpus.iterdir()) if corpus.is_dir() else [corpus]
    text = datasets.Dataset.from_json(list(map(str, files)))
    sets = {"train": text.map(in_full_rows, batched=True, remove_columns=text.column_names)}
    model = transformers.AutoModelForMaskedLM.from_pretrained(work["model"])
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    steps = max(work["tokens"] // (BATCH_SIZE * ROW_TOKENS), 1)
    settings = {"learning_rate": LR, "per_device_train_batch_size": BATCH_SIZE, "max_steps": steps}
    trainer(model, collator, sets, folder, **settings).train()
    model.save_pretrained(folder)


def encode(task: dict[str, Any], role: str, tokenizer: Any) -> list[dict[str, Any]]:
    texts, labels = task[role]["texts"], task[role]["labels"]
    if task["kind"] == "tagging":
        encoded = tokenizer(texts, is_split_into_words=True, truncation=True, max_length=512)
        numbers = {tag: number for number, tag in enumerate(task["classes"])}
        tags = [[numbers[tag] for tag in sentence.split("\t")] for sentence in labels]
        labels = [
            [IGNORED if word is None else of_row[word] for word in encoded.word_ids(row)]
            for row, of_row in enumerate(tags)
        ]
    else:
        encoded = tokenizer(*map(list, zip(*texts, strict=True)), truncation=True, max_length=512)
    return [
        {name: rows[row] for name, rows in encoded.items()} | {"labels": label}
        for row, label in enumerate(labels)
    ]


def fine_tune(work: dict[str, Any], name: str, tokenizer: Any, folder: Path) -> None:
    """Do all the trials of a task. One with no validations is a short trial of a rate."""
    task = work["tasks"][name]
    sets = {role: encode(task, role, tokenizer) for role in ("train", "dev", "test")}
    auto_class: Any = transformers.AutoModelForSequenceClassification
    collator: Any = transformers.DataCollatorWithPadding(tokenizer)
    if task["kind"] == "tagging":
        auto_class = transformers.AutoModelForTokenClassification
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
    for trial in (trial for trial in work["trials"] if trial["task"] == name):
        start = folder if trial["adapted"] else work["model"]
        tuning = trainer(
            auto_class.from_pretrained(start, num_labels=len(task["classes"])),
            collator,
            sets,
            folder,
            learning_rate=trial["lr"],
            per_device_train_batch_size=trial["batch_size"],
            per_device_eval_batch_size=trial["batch_size"],
            max_steps=trial["steps"],
            seed=trial["seed"],
            eval_strategy="steps" if trial["interval"] else "no",
            eval_steps=trial["interval"],
        )
        tuning.train()
        scored: Any = sets["test"] if trial["interval"] else sets["dev"][: work["search_rows"]]
        tuning.predict(scored)


def main(work_file: str, folder: str) -> None:
    transformers.logging.set_verbosity_error()
    work = json.loads(Path(work_file).read_bytes())
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"])
    run_mlm(work, tokenizer, Path(folder))
    for name in work["tasks"]:
        fine_tune(work, name, tokenizer, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
