"""Where a model runs, and in what precision."""

from typing import Any

import torch

from data_utils.support.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, local_rank: int) -> torch.device:
    """The device of that name or, for `auto`, this rank's GPU if the node has any. Further ranks share the GPUs."""
    gpus = torch.cuda.device_count()
    if name in ("auto", "cuda") and gpus:
        return torch.device("cuda", local_rank % gpus)
    device = torch.device("cpu" if name == "auto" else name)
    available = {
        "cpu": True,
        "mps": torch.backends.mps.is_available(),
        "cuda": (device.index or 0) < gpus,
    }
    if not available[device.type]:
        raise UserError(
            f"device is '{name}', but torch finds no such device here. Use --device auto."
        )
    return device


def choose_precision(setting: str, device: torch.device, *, scales_loss: bool = True) -> str:
    """`auto` is bf16 on a GPU that has it, fp16 on other GPUs for a caller that scales its loss, and else fp32."""
    on_gpu = device.type == "cuda"
    has_bf16 = on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)
    if setting == "fp16" and not on_gpu:
        raise UserError("precision fp16 needs a GPU. Leave precision out.")
    if setting == "bf16" and on_gpu and not has_bf16:
        raise UserError("this GPU has no bf16. Leave precision out.")
    return (
        setting
        if setting != "auto"
        else "bf16"
        if has_bf16
        else "fp16"
        if on_gpu and scales_loss
        else "fp32"
    )


def autocast(device: torch.device, precision: str) -> Any:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")
