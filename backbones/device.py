"""Choose the device and the precision, and manage a device's random state and memory."""

import os
import sys
import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from data_utils.support.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Only CUDA has a type for this error. The CPU's allocator and mps raise a plain RuntimeError.
OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory")
# A narrower model spends too little of its time in matrix products to gain from bf16 on a CPU.
CPU_BF16_MIN_WIDTH = 384


def choose_device(name: str, local_rank: int) -> torch.device:
    """Return the device of that name. Ranks beyond the number of GPUs share them.

    `auto` is what the variable PRETRAIN_DEVICE names, or else the first of cuda, mps and cpu that
    the machine has.
    """
    if name == "auto":
        name = _named_by_environment() or _best_device_type()
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps" and torch.backends.mps.is_available():
        return torch.device("mps")

    gpus = torch.cuda.device_count()
    index = torch.device(name).index
    if name == "mps" or (index or 0) >= gpus:
        raise UserError(
            f"device is '{name}', but torch {torch.__version__} finds no such device here. "
            "Use --device cpu."
        )
    _require_working_cuda()
    return torch.device("cuda", local_rank % gpus if index is None else index)


def _named_by_environment() -> str | None:
    name = os.environ.get("PRETRAIN_DEVICE") or "auto"
    if name not in ("auto", "cpu", "cuda", "mps"):
        raise UserError(f"PRETRAIN_DEVICE is '{name}', but should be auto, cpu, cuda or mps.")
    return None if name == "auto" else name


def _best_device_type() -> str:
    if torch.cuda.device_count():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _require_working_cuda() -> None:
    """Check that CUDA initialises. torch also counts GPUs whose driver is too old."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The warning would repeat the error.
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"this machine's GPU cannot be used: {str(error).strip()}\n"
            "To go on without it, set `device: cpu` (--device cpu)."
        ) from None


def device_name(device: torch.device) -> str:
    """Return the model of a CUDA device, or the type of any other."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def why_this_device(name: str, device: torch.device) -> str:
    """Return the reason why `choose_device(name)` gave this device, as a clause for the log."""
    if name != "auto":
        return f"device is {name}"
    if _named_by_environment():
        return f"PRETRAIN_DEVICE is {device.type}"
    if device.type != "cpu":
        return "torch found this GPU"
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    return "torch finds no GPU"


def choose_precision(setting: str, device: torch.device, *, scales_loss: bool = True) -> str:
    """Return fp32, bf16 or fp16.

    `auto` is bf16 on a CUDA device that has it, fp16 on an older one if the caller scales its
    loss, and fp32 everywhere else.
    """
    if device.type != "cuda":
        if setting == "fp16":
            raise UserError("precision fp16 needs a CUDA GPU. Leave precision out.")
        return "fp32" if setting == "auto" else setting
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if setting == "bf16" and not has_bf16:
        raise UserError("this GPU has no bf16. Leave precision out.")
    if setting != "auto":
        return setting
    if has_bf16:
        return "bf16"
    return "fp16" if scales_loss else "fp32"


def trains_in_cpu_bf16(setting: str, device: torch.device, width: int) -> bool:
    """Return whether `precision: auto` trains a model this wide in bf16, because the CPU has units.

    Prediction stays in fp32, so that a model gives the same answers on every CPU. The variable
    PRETRAIN_CPU_BF16=0 turns this off.
    """
    if setting != "auto" or device.type != "cpu" or os.environ.get("PRETRAIN_CPU_BF16") == "0":
        return False
    units: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_units = any(units.get(name) for name in ("amx_bf16", "avx512_bf16"))
    return has_units and torch.backends.mkldnn.is_available() and width >= CPU_BF16_MIN_WIDTH


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device. The host does not wait for a copy to a CUDA device."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether torch raised this error for lack of memory, on any device."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    message = str(error)
    return isinstance(error, RuntimeError) and any(
        phrase in message for phrase in OUT_OF_MEMORY_PHRASES
    )


def seed_dropout(device: torch.device, seed: int) -> None:
    """Seed the host's generator and this device's. `torch.manual_seed` would seed all devices."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Return a context manager that restores the host's and the device's random state."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def peak_memory_bytes(device: torch.device) -> int:
    """Return the most memory that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":  # It reports no peak, but its allocator keeps what it has taken.
        return torch.mps.driver_allocated_memory()
    try:
        import resource
    except ImportError:  # Windows has no such module, and only there is psutil a dependency.
        import psutil

        memory = psutil.Process().memory_info()
        return int(getattr(memory, "peak_wset", memory.rss))
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
