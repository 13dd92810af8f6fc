"""The exception for a user's mistake, and a helper for its message."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in settings or input, shown without a traceback. It names the cause and a fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest choice or lists them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f" Did you mean '{nearest[0]}'?"
    if len(choices) <= 30:
        return f" Choose from: {', '.join(choices)}."
    return " --help lists the valid names."
