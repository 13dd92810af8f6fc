"""A pretend CUDA device, so that a machine without one takes the project's real `cuda` branches.

All tensors are ordinary CPU tensors, so the numbers are real. A mark on a tensor's storage says
that it is on the GPU. A `TorchFunctionMode` answers `.device` from that mark, refuses what CUDA
refuses, applies CUDA's autocast rules, and counts each time that the host would wait. As `MAC`, it
plays mps instead, and refuses float64 and `found_inf`.

It does not see into C++ (autograd's formulas, DDP's reducer), torch.compile, streams, nccl, real
kernels, other threads or other processes.

    def test_something(gpu):      # runs twice, on an H100 and on a T4; or ask for `h100` or `t4`
        ...
        assert not gpu.waits

    with pretend_gpu(T4) as gpu:  # for a part of a test
        ...
"""

import os
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.attention.varlen  # noqa: F401 (It must not be imported while torch is patched.)
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from transformers import modeling_utils


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int] | None
    device: torch.device = torch.device("cuda", 0)  # noqa: RUF009 (It cannot be changed.)


H100 = Card("Pretend H100", (9, 0))
T4 = Card("Pretend T4", (7, 5))
MAC = Card("mps", None, torch.device("mps", 0))

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]
SOURCE = tuple(str(ROOT / name) for name in ("pretrain", "backbones", "evaluate", "examples"))

# These are the operations that CUDA's autocast runs in half precision, and in full precision.
HALF = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d"}
HALF |= {"scaled_dot_product_attention"}
FULL = {"layer_norm", "softmax", "log_softmax", "sum", "cumsum", "exp", "log", "pow", "__pow__"}
FULL |= {"norm", "normalize", "rsqrt", "cross_entropy", "nll_loss", "mse_loss", "kl_div"}
FULL |= {"binary_cross_entropy_with_logits", "cosine_similarity"}
# These accept tensors from two devices.
MAY_MIX = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "_parse_to"}
MAY_MIX |= {"view_as", "expand_as", "is_set_to", "__set__", "untyped_storage"}
# These give the host a value, or a shape that depends on values.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"}
READS |= {"nonzero", "masked_select", "unique", "unique_consecutive"}


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def mark(value, on_gpu):
    """Return `value`, with its new tensors placed. A view keeps the place of its storage."""
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(value):
            storage = tensor.untyped_storage()
            if not hasattr(storage, "on_gpu"):
                storage.on_gpu = on_gpu
    return value


def cast(value, dtype):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(dtype)
    if type(value) in (list, tuple):
        return type(value)(cast(item, dtype) for item in value)
    return value


class PretendGpu(TorchFunctionMode):
    """`waits` counts the host's waits by "file:line reason". `calls` counts operations by name."""

    def __init__(self, card):
        super().__init__()
        self.card = card
        self.waits = Counter()
        self.calls = Counter()
        self.is_stuck = False  # If so, queued work never ends, as behind a hung all-reduce.
        self._in_backward = False

    def wait(self, reason):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(SOURCE):
            frame = frame.f_back
        if frame:
            file = Path(frame.f_code.co_filename).relative_to(ROOT).as_posix()
            self.waits[f"{file}:{frame.f_lineno} {reason}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "").removesuffix(".default")
        inputs = tensors_in((args, kwargs))
        if self._in_backward:
            mark(inputs, True)  # What autograd made in C++ has no mark yet.
        on_gpu = any(map(is_on_gpu, inputs))

        if name == "__get__":
            return self._attribute(function, args[0], on_gpu)
        if name in MAY_MIX:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name in ("backward", "grad"):
            return mark(self._backward(function, args, kwargs, on_gpu), on_gpu)
        if name == "pin_memory":
            assert not on_gpu, "only CPU tensors can be pinned"
            return args[0].clone()
        if on_gpu:
            self._check(name, args, inputs)

        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == self.card.device.type
            if on_gpu:
                kwargs["device"] = CPU
            if on_gpu and name in ("tensor", "as_tensor"):
                self.wait("blocking copy")
                return mark(function(*args, **kwargs).clone(), True)
        if not on_gpu:
            return mark(function(*args, **kwargs), False)

        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        is_cast = name in HALF or name in FULL
        if is_cast and torch.is_autocast_enabled("cuda") and "out" not in kwargs:
            dtype = torch.get_autocast_dtype("cuda") if name in HALF else torch.float32
            args = cast(args, dtype)
            kwargs = {key: cast(value, dtype) for key, value in kwargs.items()}
        if self.card == MAC and kwargs.get("found_inf") is not None:
            raise RuntimeError("mps's fused optimisers take no found_inf")
        self.calls[name] += 1
        return self._place(function(*args, **kwargs))

    def _place(self, value):
        if self.card == MAC and any(each.dtype == torch.float64 for each in tensors_in(value)):
            raise TypeError("the MPS framework doesn't support float64")
        return mark(value, True)

    def _attribute(self, getter, tensor, on_gpu):
        name = getattr(getter.__self__, "__name__", "")
        if on_gpu and name == "device":
            return self.card.device
        if on_gpu and name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{self.card.device.type}"
        value = getter(tensor)
        return mark(value, on_gpu) if name == "grad" else value

    def _check(self, name, args, inputs):
        """Raise where CUDA would, and count a wait, for an operation with an input on the GPU."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu().")
        if name in READS:
            self.wait(name)
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            # Indices may be on the host, at the cost of a wait.
            indices = tensors_in(args[1])
            if any(not is_on_gpu(index) or index.dtype == torch.bool for index in indices):
                self.wait("index")
            return
        is_in_place = name.endswith("_") and not name.endswith("__")
        writes_to_host = is_in_place and not is_on_gpu(inputs[0])
        # A host tensor with no dimensions counts as a number.
        reads_from_host = any(not is_on_gpu(tensor) and tensor.ndim for tensor in inputs)
        if (writes_to_host or reads_from_host) and "_like" not in name:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu"
            )

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking = None, None, False
        if name != "to":
            device = torch.device(name)
        elif args or kwargs:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], torch.Tensor) and is_on_gpu(args[0]):
                device = self.card.device
        on_gpu = is_on_gpu(tensor) if device is None else device.type == self.card.device.type
        crosses = on_gpu != is_on_gpu(tensor)
        if crosses and not non_blocking:
            self.wait("blocking copy")
        elif crosses:
            self.calls["copy without a wait"] += 1
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return self._place(moved) if on_gpu else mark(moved, False)

    def _backward(self, function, args, kwargs, on_gpu):
        """Turn the mode on again, so that custom backward functions and recomputation are seen."""
        run_engine = torch.autograd._engine_run_backward

        def run_watched(*arguments, **options):
            with self:
                return run_engine(*arguments, **options)

        with (
            mock.patch.object(self, "_in_backward", on_gpu),
            mock.patch.object(torch.autograd, "_engine_run_backward", run_watched),
        ):
            return function(*args, **kwargs)


class FlashAttention:
    """The two kernels by their formula, with the real ones' demands on their inputs.

    Queries, keys and values are (tokens, heads, width).
    """

    def __init__(self, card):
        self.card = card

    def forward(self, query, key, value, offsets, _, longest, __, dropout, *___, **options):
        with torch._C.DisableTorchFunction():
            self._check(query, key, value, offsets, longest)
            seed = torch.randint(2**31, [2]) if dropout else torch.zeros(2, dtype=torch.long)
            outputs = [
                torch.einsum("hqk,khd->qhd", weights * kept, value[span].float())
                for span, weights, kept in self._examples(
                    query, key, offsets, dropout, seed, options
                )
            ]
            log_sum_exp = torch.zeros(query.shape[1], query.shape[0])
            output = torch.cat(outputs).to(query.dtype)
            return output, log_sum_exp, seed, torch.zeros(0), torch.zeros(0)

    def backward(self, upstream, query, key, value, _, __, offsets, *others, **options):
        dropout, seed = others[3], others[5]
        with torch._C.DisableTorchFunction():
            to_query, to_key, to_value = (torch.zeros(query.shape) for _ in range(3))
            examples = self._examples(query, key, offsets, dropout, seed, options)
            for span, weights, kept in examples:
                to_output = upstream[span].float()
                to_value[span] = torch.einsum("hqk,qhd->khd", weights * kept, to_output)
                to_weights = torch.einsum("qhd,khd->hqk", to_output, value[span].float()) * kept
                mean = (weights * to_weights).sum(-1, keepdim=True)
                to_scores = weights * (to_weights - mean) * options["scale"]
                to_query[span] = torch.einsum("hqk,khd->qhd", to_scores, key[span].float())
                to_key[span] = torch.einsum("hqk,qhd->khd", to_scores, query[span].float())
            return tuple(gradient.to(query.dtype) for gradient in (to_query, to_key, to_value))

    def _check(self, query, key, value, offsets, longest):
        if self.card.capability < (8, 0):
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
            raise RuntimeError("FlashAttention needs all of its inputs in fp16, or all in bf16")
        if offsets.dtype != torch.int32:
            raise RuntimeError("FlashAttention needs int32 offsets")
        width = query.shape[2]
        if width % 8 or width > 256 or any(each.stride(2) != 1 for each in (query, key, value)):
            raise RuntimeError("FlashAttention needs contiguous heads of 8, 16, ... or 256")
        assert offsets.diff().max() <= longest
        assert offsets[-1] == len(query)
        assert len(offsets) <= 65536

    def _examples(self, query, key, offsets, dropout, seed, options):
        """Yield each example's span, its weights (heads, queries, keys) and its dropout mask."""
        generator = torch.Generator().manual_seed(int(seed.view(torch.long)[0]))
        window = options.get("window_size_left")
        for start, end in pairwise(offsets.tolist()):
            if start == end:
                continue
            span = slice(start, end)
            scores = torch.einsum("qhd,khd->hqk", query[span].float(), key[span].float())
            scores *= options["scale"]
            if window not in (None, -1):
                positions = torch.arange(end - start)
                is_far = (positions - positions[:, None]).abs() > window
                scores = scores.masked_fill(is_far, -torch.inf)
            kept = (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout)
            yield span, scores.softmax(-1), kept


def answering(answer):
    return lambda *_, **__: answer


def _torch_mps():
    """Return patches that make torch find a Mac's GPU."""
    functions = dict.fromkeys(["manual_seed", "get_rng_state", "set_rng_state"], answering(None))
    return [
        mock.patch.object(torch.backends.mps, "is_available", answering(True)),
        mock.patch.object(torch.cuda, "device_count", answering(0)),
        mock.patch.multiple(torch.mps, driver_allocated_memory=answering(2**30), **functions),
    ]


def _torch_cuda(gpu):
    """Return patches of `torch.cuda` that describe one card and run nothing."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": gpu.card.capability,
        "get_device_name": gpu.card.name,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "max_memory_reserved": 2**30,
    }
    idle = ["init", "_lazy_init", "set_device", "empty_cache", "manual_seed", "manual_seed_all"]
    idle += ["get_rng_state", "set_rng_state"]
    functions = {name: answering(answer) for name, answer in answers.items()}
    functions |= dict.fromkeys(idle, answering(None))
    functions["synchronize"] = lambda *_: gpu.wait("synchronize")
    event = SimpleNamespace(record=answering(None), query=lambda: not gpu.is_stuck)
    return [mock.patch.multiple(torch.cuda, Event=answering(event), **functions)]


def _no_hub_kernels():
    """Return a patch that fails the test where transformers would fetch native code."""
    kernelize = getattr(modeling_utils, "kernelize", None)

    def kernelize_on_cpu_only(model, *arguments, **options):
        if model.device.type != "cpu":
            pytest.fail("transformers would fetch kernels from the hub. Pass use_kernels=False.")
        return kernelize(model, *arguments, **options)

    return mock.patch.object(modeling_utils, "kernelize", kernelize_on_cpu_only, create=True)


def _around_cpp(card):
    """Return patches for the places where C++ would see that a tensor is really on the CPU."""
    flatten = safetensors.torch._flatten_as_ptr
    group = torch._C._group_tensors_by_device_and_dtype

    def flatten_on_host(state, *others):
        return flatten({name: tensor.cpu() for name, tensor in state.items()}, *others)

    def group_by_mark(lists, with_indices):
        return {
            (card.device if is_on_gpu(tensors_in(found)[0]) else device, dtype): found
            for (device, dtype), found in group(lists, with_indices).items()
        }

    return [
        mock.patch.object(safetensors.torch, "_flatten_as_ptr", flatten_on_host),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", group_by_mark),
        # Recomputation compares devices too, once from within a call, where the mode is off.
        mock.patch.dict(
            torch.utils.checkpoint._allowed_determinism_checks_to_fns,
            default=lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype},
        ),
    ]


@contextmanager
def pretend_gpu(card=H100):
    """Within this block, torch finds one such card, and `device: auto` chooses it."""
    gpu = PretendGpu(card)
    flash = FlashAttention(card)
    with ExitStack() as stack:
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        library.impl("_flash_attention_forward", flash.forward, "CPU")
        library.impl("_flash_attention_backward", flash.backward, "CPU")
        any_device = mock.patch.dict(os.environ, PRETRAIN_DEVICE="auto")
        backend = _torch_mps() if card == MAC else _torch_cuda(gpu)
        for patch in (any_device, *backend, _no_hub_kernels(), *_around_cpp(card)):
            stack.enter_context(patch)
        yield stack.enter_context(gpu)
