"""The user's own tasks. The files tell whether one is classification, regression or tagging."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from data_utils.readers import labelled, tagged
from data_utils.readers.reading import InputFile, read_lines
from data_utils.support.errors import UserError
from glue_eval.config import ExtraTask
from glue_eval.reading import sources
from glue_eval.reading.entities import JOINER, in_scheme, scheme_of
from glue_eval.reading.splits import Split, TaggedFile, TaskData
from glue_eval.tasks import CORRELATIONS, ENTITY_METRICS, ScoredTask

log = logging.getLogger(__name__)

LONGEST_LIKELY_SENTENCE = 2000  # words


def load_own(name: str, options: ExtraTask, trains: bool) -> TaskData:
    paths = _paths(name, options, trains)
    keys = tagged.Keys(
        options.text_keys[0] if options.text_keys else None, options.label_key, options.tag_names
    )
    files = [InputFile(path, options.reading) for path in paths.values()]
    if any(layouts := [tagged.layout_of(file, keys) for file in files]):
        data, splits = _tagging(name, files, layouts, trains)
    else:
        try:
            data, splits = _labelling(name, paths, options)
        except labelled.NoSuchColumn as error:
            raise UserError(
                f"{error}\nFor tagging, tags must be like O and B-PER, or numbers with tag_names."
            ) from None
    by_role = dict(zip(paths, splits, strict=True))
    data.train, data.dev[name] = by_role.get("train"), by_role["dev"]
    if "test" in by_role:
        data.test[name] = by_role["test"]
        if not data.scored_test:
            data.note(f"{paths['test'].name} has no labels, so it is only predicted.")
        if same := [
            role
            for role in paths
            if role != "test" and by_role[role].digest == by_role["test"].digest
        ]:
            data.note(
                f"the test file holds the {same[0]} file's rows, so its score is not that of unseen data."
            )
    return data


def _paths(name: str, options: ExtraTask, trains: bool) -> dict[str, Path]:
    paths = {}
    for role in ["train"] * trains + ["dev", "test"]:
        if given := getattr(options, role):
            paths[role] = Path(given).expanduser()
            if not paths[role].is_file():
                raise UserError(f"there is no file '{paths[role]}'.")
        elif options.folder and (
            found := sources.in_own_folder(Path(options.folder).expanduser(), role)
        ):
            paths[role] = found
        elif role != "test":
            mend = ", or score a fine-tuned model with max_epochs 0" if role == "train" else ""
            where = f" in {options.folder}" if options.folder else ""
            raise UserError(f"extra_tasks.{name} has no {role} file{where}. Give one{mend}.")
    return paths


def _labelling(
    name: str, paths: Mapping[str, Path], options: ExtraTask
) -> tuple[TaskData, list[Split]]:
    sets = labelled.read_labelled_sets(
        list(paths.values()), options, trains="train" in paths, ends_in_test="test" in paths
    )
    classes = tuple(sets[0].classes) if sets[0].classes else None
    data = TaskData(
        ScoredTask(name, name, ("accuracy", "macro_f1") if classes else CORRELATIONS, classes)
    )
    splits = []
    for path, examples in zip(paths.values(), sets, strict=True):
        data.note_skipped(path, examples.dropped, "with no label")
        splits.append(Split([path], examples.texts, examples.targets, len(examples.dropped)))
    return data, splits


def _tagging(
    name: str,
    files: Sequence[InputFile],
    layouts: Sequence[tagged.Fields | tagged.Columns | None],
    trains: bool,
) -> tuple[TaskData, list[Split]]:
    spellings: dict[str, str] = {}
    notes: list[str] = []
    splits = []
    for file, layout in zip(files, layouts, strict=True):
        if not layout:
            raise UserError(
                f"{file.path} holds no words with tags, as the other files of {name} do. Check its columns."
            )
        splits.append(_read_tagged(file, layout, spellings, notes))
    tags = [
        {tag for label in split.labels for tag in label.split(JOINER)} - {"O"} for split in splits
    ]
    if trains and not tags[0]:
        raise UserError(
            f"every word of {files[0].path} has the tag O. Check that label_key is the column of tags."
        )
    for file, others in zip(files, tags, strict=True):
        if trains and (unseen := {tag[2:] for tag in others} - {tag[2:] for tag in tags[0]}):
            notes.append(
                f"{file.path.name} has types that training lacks: {', '.join(sorted(unseen)):.200}."
            )
    classes = ("O", *sorted(tags[0], key=lambda tag: (tag[2:], tag)))
    data = TaskData(ScoredTask(name, name, ENTITY_METRICS, classes))
    for note in notes:
        data.note(note)
    return data, splits


def _read_tagged(
    file: InputFile,
    layout: tagged.Fields | tagged.Columns,
    spellings: dict[str, str],
    notes: list[str],
) -> Split:
    sentences, name = list(tagged.sentences(file, layout)), file.path.name
    file.warn_of_skipped()
    if not sentences:
        raise UserError(f"{file.path} holds no sentences.")
    tags = _spell_tags(file.path, sentences, spellings)
    scheme = scheme_of(tags)
    longest = max(sentences, key=lambda sentence: len(sentence.words))
    is_conll = isinstance(layout, tagged.Columns)
    if is_conll and len(longest.words) == 1 < len(sentences):
        raise UserError(
            f"{file.path}, line {sentences[0].lines[0] + 1}: a blank line follows every word. "
            "Leave blank lines only between sentences."
        )
    if is_conll and len(longest.words) > LONGEST_LIKELY_SENTENCE:
        notes.append(
            f"{name}, line {longest.lines[0]}: no blank line ends a sentence for {len(longest.words):,} words."
        )
    if odd := [
        one for one, own in zip(sentences, tags, strict=True) if in_scheme(own, scheme) != own
    ]:
        notes.append(
            f"{len(odd):,} sentence(s) of {name} break the rules of {scheme}, the first at line {odd[0].lines[0]}; "
            "a tag that continues no entity is read as beginning one."
        )
        log.warning(
            "%s", notes[-1]
        )  # before the long work, since a stray blank line may be the cause
    if file.skipped:
        notes.append(f"skipped {file.skipped:,} sentence(s) of {name} that could not be read.")
    if isinstance(layout, tagged.Columns) and layout.has_other_tags:
        notes.append(
            f"the tags of {name} are read from column {layout.tags + 1}; label_key changes that."
        )

    lines = list(read_lines(file.path, file.reading)) if is_conll else []
    source = TaggedFile(layout, scheme, sentences, lines, file.suffix)
    labels = [JOINER.join(in_scheme(own, "IOB2")) for own in tags]
    return Split([file.path], [tuple(one.words) for one in sentences], labels, file.skipped, source)


def _spell_tags(
    path: Path, sentences: Sequence[tagged.Sentence], spellings: dict[str, str]
) -> list[list[str]]:
    """Each sentence's tags in one spelling. `spellings` holds the types that were met before, in any file."""
    spelt: dict[str, str] = {}
    for sentence in sentences:
        for line, tag in zip(sentence.lines, sentence.tags, strict=True):
            if tag not in spelt:
                if not (usual := tagged.spell(tag, spellings)):
                    mend = "Write O, or B-, I-, E- or S- and a type"
                    if tag.isdecimal():
                        mend = "If tags are numbered, set tag_names to their names in order, such as O,B-PER,I-PER"
                    raise UserError(f"{path}, line {line}: {tag!r:.40} is no tag. {mend}.")
                spelt[tag] = usual
    return [[spelt[tag] for tag in sentence.tags] for sentence in sentences]
