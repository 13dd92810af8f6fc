"""What this package knows of the formats that earlier releases wrote."""

import numpy as np


def whole_arrays(format_version: int, token_type: np.dtype) -> list[tuple[str, np.dtype]]:
    """The names and types of the two files in which a store of version 1 has all its tokens."""
    return [("tokens", token_type), ("flags", np.dtype("u1"))] if format_version == 1 else []
