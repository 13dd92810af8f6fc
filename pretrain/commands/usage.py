"""The commands' help. Its imports are light, so that `predict` starts quickly."""

from data_utils.support.options import Parser

USAGE = """\
Continual multi-task pretraining for BERT-style encoders.

  python -m pretrain --labels FILE --save RUN         train a classifier from a few labelled rows
  python -m pretrain --config FILE [settings]         pretrain; the same command again resumes
  python -m pretrain sample                           write example files for a first run
  python -m pretrain predict  MODEL FILE --to OUT     add a model's predictions to a file's rows
  python -m pretrain review   RUN --to FILE           choose labels to check and rows to label
  python -m pretrain search   MODEL QUERY [--in DIR]  find the passages that match a query
  python -m pretrain extend   RUN [settings]          continue a run on new data
  python -m pretrain export   RUN --to DIR            write a model for transformers or ONNX
  python -m pretrain report   RUN [RUN ...]           write a self-contained HTML report
  python -m pretrain plan     [settings]              list a run's stages, budgets and steps
  python -m pretrain check    [settings]              estimate a run's time and memory
  python -m pretrain prepare  [settings]              tokenise the corpus ahead of a run
  python -m pretrain examples [settings]              show the model's inputs for each task
  python -m pretrain evaluate MODEL [MODEL ...]       compare held-out MLM losses
  python -m pretrain compare  --config study.yaml     compare recipes over several seeds

Flags override the config file, which overrides the defaults."""

_RUN = "config train_data init modes schedule train_tokens batch_size seq_length"
# The flags that each command's --help lists. A command that is not named here lists all of its own.
COMMON_FLAGS = {
    "": "config save labels label_key train_data init score_on modes schedule train_tokens "
    "batch_size lr device verbose",
    "plan": f"{_RUN} passes json",
    "check": f"{_RUN} micro_batch_size precision device json",
    "examples": f"{_RUN} masking count json",
    "compare": f"{_RUN} save lr device",
    "prepare": "config train_data init tokenizer data_format text_layout text_key encoding "
    "skip_bad_records cache_dir json",
    "evaluate": "config valid_data seq_length masking eval_rows text_key device json",
    "predict": "to min_accuracy top stage text_keys role device",
    "review": "to rows text_keys device",
    "extend": "labels train_data name valid_data replay passes train_tokens lr score_on device "
    "verbose",
}


def command_parser(command: str, description: str, *, json_flag: bool = False) -> Parser:
    common = COMMON_FLAGS.get(command, "").split()
    parser = Parser(f"python -m pretrain {command}".strip(), description, common)
    parser.usage = "%(prog)s [options]"
    if json_flag:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser
