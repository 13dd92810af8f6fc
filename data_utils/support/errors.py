"""The error for a user's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in settings or input, shown with no traceback. It names the cause and the mend."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A space and a sentence that offers the nearest valid spelling, or lists a few choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f" Did you mean '{nearest[0]}'?"
    if len(choices) <= 30:
        return f" Choose from: {', '.join(choices)}."
    return " --help lists the valid names."
