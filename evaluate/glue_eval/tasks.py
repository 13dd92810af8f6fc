"""What each GLUE task is: its columns, classes, metrics, official sizes and names."""

from data_utils.labelled.scored_task import DIAGNOSTIC_NAME, Part, ScoredTask
from data_utils.readers.cells import normalize_name


def _glue(
    title: str,
    text_keys: tuple[str, ...],
    classes: tuple[str, ...] | None,
    metrics: tuple[str, ...],
    rows: tuple[int, int, int],
    numbered: bool = False,
) -> ScoredTask:
    name = normalize_name(title)
    kind = "classification" if classes else "regression"
    train_rows, dev_rows, test_rows = rows
    dev, test = (Part(name, "dev", dev_rows),), (Part(title, "test", test_rows),)
    return ScoredTask(
        name, title, kind, metrics, classes, text_keys, train_rows, dev, test, numbered
    )


_ONE, _TWO, _QUESTIONS = ("sentence",), ("sentence1", "sentence2"), ("question1", "question2")
_ACCURACY, _WITH_F1 = ("accuracy",), ("accuracy", "f1")
_ENTAILMENT = ("entailment", "not_entailment")
STSB_RANGE = (0.0, 5.0)

# The MNLI model answers the diagnostic set. Only the file called "full" has its labels.
DIAGNOSTIC = Part(DIAGNOSTIC_NAME, "diagnostic-full", 1_104)
MISMATCHED = Part("mnli-mm", "dev_mismatched", 9_832)

TASKS = {
    task.name: task
    for task in [
        _glue(
            "CoLA",
            _ONE,
            ("unacceptable", "acceptable"),
            ("mcc",),
            (8_551, 1_043, 1_063),
            numbered=True,
        ),
        _glue(
            "SST-2", _ONE, ("negative", "positive"), _ACCURACY, (67_349, 872, 1_821), numbered=True
        ),
        _glue(
            "MRPC",
            _TWO,
            ("not_equivalent", "equivalent"),
            _WITH_F1,
            (3_668, 408, 1_725),
            numbered=True,
        ),
        _glue("STS-B", _TWO, None, ("pearson", "spearman"), (5_749, 1_500, 1_379)),
        _glue(
            "QQP",
            _QUESTIONS,
            ("not_duplicate", "duplicate"),
            _WITH_F1,
            (363_846, 40_430, 390_965),
            numbered=True,
        ),
        ScoredTask(
            "mnli",
            "MNLI",
            "classification",
            _ACCURACY,
            ("entailment", "neutral", "contradiction"),
            ("premise", "hypothesis"),
            train_rows=392_702,
            dev=(Part("mnli", "dev_matched", 9_815), MISMATCHED, DIAGNOSTIC),
            test=(
                Part("MNLI-m", "test_matched", 9_796),
                Part("MNLI-mm", "test_mismatched", 9_847),
                Part("AX", "diagnostic", 1_104),
            ),
        ),
        _glue("QNLI", ("question", "sentence"), _ENTAILMENT, _ACCURACY, (104_743, 5_463, 5_463)),
        _glue("RTE", _TWO, _ENTAILMENT, _ACCURACY, (2_490, 277, 3_000)),
        _glue("WNLI", _TWO, _ENTAILMENT[::-1], _ACCURACY, (635, 71, 146), numbered=True),
    ]
}
TITLES = {name: task.title for name, task in TASKS.items()} | {
    "mnli": "MNLI-m",
    "mnli-mm": "MNLI-mm",
    "ax": "AX",
}

_NICKNAMES = {"sst": "sst2", "sts": "stsb"} | dict.fromkeys(
    ["mnlim", "mnlimm", "mnlimatched", "mnlimismatched", "ax", "diagnostic", "gluediagnostic"],
    "mnli",
)


def task_names(name: str) -> list[str]:
    """Return the GLUE tasks that a name stands for: all for `glue`, none for other names."""
    name = _NICKNAMES.get(normalize_name(name), normalize_name(name))
    return list(TASKS) if name in ("glue", "all") else [name] if name in TASKS else []
