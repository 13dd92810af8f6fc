"""The error for a user's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in settings or input. Its message names the cause and the mend, and is shown with no traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or lists a few choices; it starts with a space."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f" Did you mean '{nearest[0]}'?"
    return (
        f" Choose from: {', '.join(choices)}."
        if len(choices) <= 30
        else " --help lists the valid names."
    )
