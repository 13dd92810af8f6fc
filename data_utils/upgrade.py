"""Support for the token store formats of earlier releases."""

import numpy as np


def unsharded_arrays(format_version: int, token_type: np.dtype) -> list[tuple[str, np.dtype]]:
    """Return the (name, dtype) of the token and flag files of a version 1 store, or nothing."""
    return [("tokens", token_type), ("flags", np.dtype("u1"))] if format_version == 1 else []
