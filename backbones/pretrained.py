"""Wrappers for transformers' `from_pretrained`, `from_config` and `save_pretrained`.

By default, transformers downloads and runs native kernels once a model is on a GPU, and saves only
on rank 0. Every model is created and saved through this module, which prevents both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_log

from data_utils.support.errors import UserError

# These model types always download their attention kernels.
DOWNLOAD_KERNELS = ("mra", "rwkv", "yoso")


def from_pretrained(auto_class: Any, folder: Path | None, config: Any, **options: Any) -> Any:
    """Return the model in `folder` in fp32. The `options` are transformers' own."""
    _allow_no_downloads(config)
    with quiet_transformers():
        return auto_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            **options,
        )


def from_config(auto_class: Any, config: Any) -> Any:
    """Return a new model in fp32, with weights from torch's generator."""
    _allow_no_downloads(config)
    with quiet_transformers():
        return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)


def save_pretrained(model: Any, folder: Path, **options: Any) -> None:
    """Write the model's config and weights, on whichever rank calls it."""
    model.should_save_on_this_rank = _on_every_rank
    with quiet_transformers():
        model.save_pretrained(folder, **options)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars and its report on new weights, which we check ourselves."""
    verbosity = transformers_log.get_verbosity()
    had_bars = transformers_log.is_progress_bar_enabled()
    transformers_log.set_verbosity_error()
    transformers_log.disable_progress_bar()
    try:
        yield
    finally:
        transformers_log.set_verbosity(verbosity)
        if had_bars:
            transformers_log.enable_progress_bar()


def _on_every_rank(is_main_process: bool) -> bool:
    return True


def _allow_no_downloads(config: Any) -> None:
    """Refuse or reset the config values that would make transformers download code."""
    source = config.name_or_path or "the model"
    if config.model_type in DOWNLOAD_KERNELS:
        raise UserError(
            f"{source} is a {config.model_type} model, whose attention needs code from the hub. "
            "No downloaded code is run here, so give another model."
        )
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{source} is quantized, so it cannot be trained. Give the model that it was made from."
        )
    # A config may name a repository as its attention, or flash attention, which falls back to one.
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    config._experts_implementation = None
