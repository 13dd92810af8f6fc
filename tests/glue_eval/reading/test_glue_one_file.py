"""One labelled file as a task: its split, and the folder that is written from it."""

import csv
import json
import random
from collections import Counter

import pytest

import kit
from data_utils.labelled.splitting import write_split
from data_utils.support.errors import UserError
from glue_eval import load_settings
from glue_eval.harness import check

CUES = ["red", "green", "blue"]
FILLER = ["the", "a", "cat", "dog", "sat", "ran", "here", "there"]


def tickets(count, seed=0, words=8):
    """Rows whose first word is their label, in the shares 16, 3 and 1."""
    dice = random.Random(seed)
    labels = dice.choices(CUES, [16, 3, 1], k=count)
    return [
        {"text": " ".join([label, *dice.choices(FILLER, k=words)]), "label": label, "user": ""}
        for label in labels
    ]


def put(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def sets_of(data):
    return {"train": data.train, "dev": data.dev[data.task.name], "test": data.scored_test}


def roles_in(data):
    return {text: role for role, split in sets_of(data).items() for (text,) in split.texts}


@pytest.fixture
def split(tmp_path):
    def split(rows, **settings):
        path = put(tmp_path / "My tickets.csv", rows)
        return check(load_settings(extra_tasks=[path], **settings))["My-tickets"]

    return split


def test_each_class_is_shared_out_and_the_seed_decides_how(split):
    rows = [*tickets(400), {"text": "the only one", "label": "rare", "user": ""}]
    data = split(rows)
    totals = Counter(row["label"] for row in rows)
    for own, share in zip(sets_of(data).values(), (0.7, 0.15, 0.15), strict=True):
        found = Counter(data.task.classes[label] for label in own.labels)
        assert all(abs(found[name] - share * total) <= 1 for name, total in totals.items())
    assert roles_in(data)["the only one"] == "train"
    assert roles_in(split(rows)) == roles_in(data) != roles_in(split(rows, split_seed=1))
    assert split(rows, split="80,20,0").scored_test is None


def test_copies_near_copies_and_a_groups_rows_stay_together(split):
    rows = [row | {"user": n // 3} for n, row in enumerate(tickets(90, words=40))]
    copies = [row | {"text": row["text"].upper() + "!", "user": ""} for row in rows]
    near = [row | {"text": row["text"] + " thanks", "user": ""} for row in rows]
    roles = roles_in(split(rows + copies + near, group_key="User"))
    for start in range(0, 90, 3):
        together = [row for some in (rows, copies, near) for row in some[start : start + 3]]
        assert len({roles[row["text"]] for row in together}) == 1
    with pytest.raises(UserError, match="no column 'customer'"):
        split(rows, group_key="customer")


def test_boilerplate_that_every_group_has_is_left_out_of_the_score(split):
    rows = [row | {"user": n // 3} for n, row in enumerate(tickets(90))]
    rows += [{"text": "thank you", "label": "red", "user": user} for user in range(30)]
    sets = sets_of(split(rows, group_key="user"))
    users = [{record["user"] for record in one.records} for one in sets.values()]
    assert sum(map(len, users)) == 30
    assert ("thank you",) not in sets["test"].scored.texts


def test_rows_that_are_added_move_no_old_row(split, tmp_path):
    old = tickets(200)
    new = tickets(150, seed=1) + [{"text": f"new {n}", "label": "a", "user": ""} for n in range(9)]
    first = split(old)
    before = roles_in(first).items()
    assert before <= roles_in(split(old + new)).items()

    write_split(tmp_path / "out", first)
    mixed = random.Random(0).sample(old + new, len(old + new))
    assert not before <= roles_in(split(mixed)).items()
    for place in ("save", "split_from"):
        again = split(mixed, **{place: tmp_path / "out"})
        assert before <= roles_in(again).items()
        assert len(again.scored_test.texts) == pytest.approx(0.15 * len(mixed), abs=4)
    with pytest.raises(UserError, match="split_from"):
        split(mixed, split_from=tmp_path / "out", split_seed=5)


def test_a_file_that_is_too_small_is_refused(split):
    with pytest.raises(UserError, match="too few different rows"):
        split([{"text": cue, "label": cue} for cue in CUES] * 20)


def test_a_folder_with_no_dev_file_keeps_its_test_file(tmp_path):
    put(tmp_path / "train.csv", tickets(100))
    put(tmp_path / "test.csv", tickets(30, seed=1))
    data = check(load_settings(extra_tasks={"mine": tmp_path}))["mine"]
    sizes = [len(split.texts) for split in sets_of(data).values()]
    assert sizes == pytest.approx([85, 15, 30], abs=2)


def test_files_of_each_kind_are_scored_and_their_written_splits_read_the_same(score, tmp_path):
    import openpyxl

    rows = tickets(120)
    book = openpyxl.Workbook()
    for cells in [("Text", "Label"), *((row["text"], row["label"]) for row in rows)]:
        book.active.append(cells)
    book.save(tmp_path / "classes.xlsx")
    put(tmp_path / "amounts.csv", [row | {"label": len(row["label"]) / 2} for row in rows])
    put(tmp_path / "spans.csv", [row | {"label": [[0, len(row["label"]), "HUE"]]} for row in rows])
    blocks = [row["text"].replace(" ", " B-HUE\n", 1).split("\n") for row in rows]
    (tmp_path / "words.conll").write_text(
        "".join(f"{first}\n" + rest.replace(" ", " O\n") + " O\n\n" for first, rest in blocks)
    )
    files = [tmp_path / one for one in ("classes.xlsx", "amounts.csv", "spans.csv", "words.conll")]
    settings = load_settings(extra_tasks=files, save=tmp_path / "out")
    checked = check(settings)
    assert not (tmp_path / "out").exists()

    results = score(tasks=[], extra_tasks=files)
    for name, data in checked.items():
        entry = results["extra_tasks"][name]["test"]
        assert entry["score"] > 0.7
        assert entry["data"]["test"]["sha256"] == data.scored_test.digest
        again = check(load_settings(extra_tasks=[tmp_path / "out/splits" / name]))[name]
        for role, split in sets_of(again).items():
            assert split.digest == sets_of(data)[role].digest

    lines = (tmp_path / "out/predictions/spans-test.jsonl").read_text().splitlines()
    for record in map(json.loads, lines):
        cue = record["text"].split()[0]
        assert record["prediction"] == [{"text": cue, "type": "HUE", "start": 0, "end": len(cue)}]
    tagged = (tmp_path / "out/predictions/words-test.conll").read_text().strip().split("\n\n")
    assert [tuple(one.split()[::3]) for one in tagged] == checked["words"].scored_test.texts


def test_a_run_keeps_out_of_pretraining_the_very_rows_that_it_scores(tiny, tmp_path, caplog):
    dice = random.Random(0)
    texts = [" ".join(dice.choices(kit.WORDS, k=12)) + "." for _ in range(60)]
    rows = [{"text": text, "queue": "ab"[n % 2], "user": n // 2} for n, text in enumerate(texts)]
    task = put(tmp_path / "tickets.csv", rows)
    (tmp_path / "notes.txt").write_text("\n\n".join(texts))
    values = tiny | {"train_data": [str(tmp_path / "notes.txt")], "train_tokens": kit.STEP}
    glue = {"label_key": "queue", "lr": 1e-3, "max_epochs": 1, "seeds": [1], "baseline": None}
    caplog.set_level("INFO")
    kit.train(tmp_path / "run", **values, score_on=str(task), glue=glue)
    entry = json.loads((tmp_path / "run/glue/results.json").read_bytes())["extra_tasks"]["tickets"]
    assert entry["left_out"] == entry["test"]["left_out"] == 0
    assert f"{entry['rows'] + entry['test']['rows']} passage(s) of the corpus" in caplog.text
    assert (tmp_path / "run/glue/splits/tickets/test.jsonl").is_file()
