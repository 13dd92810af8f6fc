"""`evaluate`: the held-out MLM loss of any models, on the same rows and masks."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import create_model

from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.support.console import table
from data_utils.support.errors import UserError
from data_utils.support.options import Parser, Section
from data_utils.support.ranks import rank
from data_utils.tokenizing.tokenizer import Tokenizer
from pretrain.batching.batcher import Batcher
from pretrain.batching.corpora import Data, check_paths, load_data, named_sets
from pretrain.planning import config
from pretrain.planning.plan import Plan
from pretrain.planning.settings import Settings
from pretrain.reporting.runs import one_line
from pretrain.storage import checkpoint
from pretrain.storage.history import Measure
from pretrain.tasks import MLM
from pretrain.tasks.base import Context
from pretrain.text.documents import Corpus
from pretrain.text.example import Vocabulary
from pretrain.training.start import Origin

if TYPE_CHECKING:
    from pretrain.training.step import Engine

log = logging.getLogger(__name__)

ABOUT = """\
The held-out MLM loss of models, runs and checkpoints, on the same rows and masks.

Rows are made as for the validation of --config, or else of the first run among the models, unless flags say otherwise.
Without --valid-data, its held-out text is scored."""
OF_A_STAGE = ("seq_length", "masking", "mask_rate", "max_preds_per_seq", "batch_size")
OF_ROWS = (*OF_A_STAGE, "eval_rows", "micro_batch_size", "phrase_file", "cache_dir")
NO_CORPUS = "(none)"  # a plan needs one, but nothing is trained
FLAGS = ("valid_data", *OF_ROWS, "precision", "device", *ReadSettings.model_fields)


@dataclass
class Scored:
    tokenizer: str  # its key
    losses: dict[str, Measure | None]  # by set; None without a trained head


def command(words: list[str]) -> None:
    parser = Parser(
        "python -m pretrain evaluate",
        ABOUT,
        usage="%(prog)s MODEL [MODEL ...] --valid-data X [options]",
    )
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a hub name, model folder, run or checkpoint"
    )
    parser.add_argument("--config", metavar="FILE", help="a run's config")
    parser.add_argument("--json", action="store_true", help="print JSON")
    fields: dict[str, Any] = {
        name: (field.annotation, field) for name, field in Settings.model_fields.items()
    }
    parser.add_settings(
        create_model("Flags", __base__=Section, **{name: fields[name] for name in FLAGS}), "Rows"
    )
    options = parser.parse_args(words)
    flags = {name: value for name, value in vars(options).items() if name in FLAGS}
    settings = _settings(options.models, options.config, flags)
    if rank():
        return
    scored = {name: _score(name, settings) for name in dict.fromkeys(options.models)}
    if not options.json:
        print(_format(scored, settings))
        return
    for note in _notes(scored):
        log.warning(note)
    models = {
        name: {held_out: {MLM: loss and loss.value} for held_out, loss in one.losses.items()}
        for name, one in scored.items()
    }
    tokenizers = {name: one.tokenizer for name, one in scored.items()}
    print(
        json.dumps({"models": models, "tokenizers": tokenizers, "notes": _notes(scored)}, indent=2)
    )


def _settings(models: list[str], config_name: str | None, flags: dict[str, Any]) -> Settings:
    """Those of a run of MLM alone that validates as asked."""
    homes = filter(Path.exists, (Path(name).expanduser().absolute() for name in models))
    runs = (
        run
        for home in homes
        for run in (home, *home.parents[:2])
        if (run / "config.yaml").is_file()
    )
    runs = (run for run in runs if checkpoint.is_ours(run))
    given = config.read_file(config_name or next((run / "config.yaml" for run in runs), None))
    stages = given.get("stages") or [{}]
    values = {name: given[name] for name in (*OF_ROWS, "task_edition") if name in given}
    values |= {name: stages[0][name] for name in OF_A_STAGE if stages[0].get(name)}
    values |= {"mask_rate": given["final_mask_rate"]} if given.get("final_mask_rate") else {}
    values |= (
        {"precision": "bf16"} if given.get("precision") == "bf16" else {}
    )  # fp16 would need a GPU
    if config_name or "valid_data" not in flags:
        values |= {name: given[name] for name in ReadSettings.model_fields if name in given}
    if "valid_data" in flags:
        stages = [{}]
    else:
        values |= {
            name: given[name] for name in ("train_data", "valid_data", "split") if name in given
        }
    if not (
        values.get("train_data")
        or stages[0].get("train_data")
        or (values | flags).get("valid_data")
    ):
        raise UserError("give the text to score, as in --valid-data held-out.txt.")
    values["train_data"] = values.get("train_data") or NO_CORPUS
    only_mlm = [{"tasks": {MLM: "1B"}, "train_data": stage.get("train_data")} for stage in stages]
    return config.resolve(values | flags | {"stages": only_mlm})


def _score(name: str, settings: Settings) -> Scored:
    log.info("Scoring %s", name)
    path = Path(name).expanduser()
    if (path / "run.json").is_file():  # the weights that the run hands over
        has_checkpoints = any((path / "checkpoints").glob("step-*"))
        path = (
            path / "model"
            if (path / "model").is_dir() and not has_checkpoints
            else checkpoint.final(path).path
        )
    settings = settings.replace(init=str(path) if path.exists() else name)
    plan = Plan(settings)
    origin = Origin.find(settings, plan)
    if plan.sources != [
        (NO_CORPUS,)
    ]:  # whose documents the run held out, or left out of its held-out text
        check_paths(settings, plan)
        data = load_data(settings, plan, origin.tokenizer)
    else:
        data = _held_out_only(settings, plan, origin.tokenizer)
    if not data.valid:
        raise UserError("the run holds no text out. Give some, as in --valid-data held-out.txt.")

    from backbones.loading import MLM_HEAD, untrained_heads
    from pretrain.training.validation import Validator

    engine = engine_alone(origin, settings, plan)
    if MLM_HEAD in untrained_heads(engine.model.encoder.model):
        return Scored(origin.tokenizer.key, dict.fromkeys(data.valid))
    losses: dict[str, Measure | None] = {}
    for scores in Validator(plan, data, engine, settings.eval_rows).run(with_test=False) or []:
        if MLM not in scores.metrics:
            why = (
                "its loss is not finite" if scores.losses else "nothing was masked. Give more text"
            )
            raise UserError(f"{name} cannot be scored on '{scores.name}': {why}.")
        losses[scores.name] = Measure(**scores.metrics[MLM])
    return Scored(origin.tokenizer.key, losses)


def _held_out_only(settings: Settings, plan: Plan, tokenizer: Tokenizer) -> Data:
    sources = named_sets(settings.valid_data, "valid")
    sets = {name: whole_corpus(source, tokenizer, settings) for name, source in sources.items()}
    vocabulary, stores = Vocabulary(tokenizer), [corpus.store for corpus in sets.values()]
    styles = [plan.validation_format]
    plan.tasks[MLM].set_up(Context(vocabulary, stores, styles, settings.phrase_file))
    corpora = {sources[name]: corpus for name, corpus in sets.items()}
    return Data(Batcher(corpora, plan.tasks, vocabulary, settings.seed), sets, {})


def whole_corpus(source: tuple[str, ...], tokenizer: Tokenizer, settings: Settings) -> Corpus:
    return Corpus(prepare(source, tokenizer, settings, settings.cache_dir)[0])


def engine_alone(origin: Origin, settings: Settings, plan: Plan) -> "Engine":
    """The model on this process's device, whether or not there are other ranks."""
    from pretrain.training.distributed import World
    from pretrain.training.step import Engine

    world = World(settings, alone=True)
    return Engine(origin.model(settings.replace(compile=False), plan), settings, world)


def _notes(scored: dict[str, Scored]) -> list[str]:
    notes = [
        f"{name} has no trained MLM head, so it has no MLM loss. Compare it by fine-tuning, with python -m glue_eval."
        for name, one in scored.items()
        if not any(one.losses.values())
    ]
    if len({one.tokenizer for one in scored.values()}) > 1:
        notes.append(
            "These models have different tokenizers, and losses under different tokenizers cannot be compared. "
            "To compare such models, fine-tune them: python -m glue_eval --model A --baseline B."
        )
    return notes


def _format(scored: dict[str, Scored], settings: Settings) -> str:
    """A loss is compared with the first one in its column that has the same tokenizer."""
    keys = list(dict.fromkeys(one.tokenizer for one in scored.values()))
    sets = list(dict.fromkeys(held_out for one in scored.values() for held_out in one.losses))
    compares = len(scored) > len(keys)
    firsts: dict[tuple[str, str], Measure] = {}
    rows = []
    for name, one in scored.items():
        rows.append(
            row := [one_line(name), *[str(keys.index(one.tokenizer) + 1)] * (len(keys) > 1)]
        )
        for held_out in sets:
            loss = one.losses.get(held_out)
            row.append(f"{loss.value:.3f}" if loss else "-")
            if compares:
                row.append(
                    _against(firsts.setdefault((one.tokenizer, held_out), loss), loss)
                    if loss
                    else ""
                )
    header = ["model", *["tokenizer"] * (len(keys) > 1)]
    header += [
        title
        for held_out in sets
        for title in (one_line(held_out), *["against the first"] * compares)
    ]
    how = (
        f"MLM loss on {settings.eval_rows} rows of {settings.seq_length} tokens, with {settings.mask_rate:.0%} masked "
        f"({settings.masking} masking). Lower is better"
        + ("; ± is a 95% interval." if compares else ".")
    )
    return "\n\n".join([table(header, rows), how, *_notes(scored)])


def _against(first: Measure, loss: Measure) -> str:
    change = loss.over(first)
    noise = "" if change.noise is None else f" ± {change.noise:.3f}"
    word = {1: "better", -1: "worse", 0: "within the noise"}[change.sign]
    return "" if first is loss else f"{-change.gain:+.3f}{noise}, {word}"
