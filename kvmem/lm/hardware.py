"""Load a model on the device, and in the float type, that this machine does well."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

REVISIONS = {"Qwen/Qwen3-0.6B": "c1899de289a04d12100db370d81485cdf75e47ca"}  # as specified
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_dtype() -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(best_device()) else torch.float32


def load_model(name: str, dtype: str = "auto") -> tuple[Any, Any]:
    """A frozen model and its tokenizer, from the Hugging Face hub or a folder, on CUDA when there is one."""
    if dtype not in ("auto", *DTYPES):
        raise ValueError(f"dtype is {dtype!r}; choose auto, float32 or bfloat16")
    chosen = DTYPES.get(dtype, best_dtype())
    logging.disable_progress_bar()
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=chosen, revision=REVISIONS.get(name, "main"))
        tokenizer = AutoTokenizer.from_pretrained(name, revision=REVISIONS.get(name, "main"))
    except OSError as error:
        raise OSError(
            f"this study needs the model {name}, which could not be loaded. Check its name and the network, "
            "or point at a local copy with --set model=FOLDER"
        ) from error
    return model.to(best_device()).eval().requires_grad_(False), tokenizer


class _Float32Products(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in (F.linear, torch.addmm) and args[0].dtype in (torch.bfloat16, torch.float16):
            return func(*(None if arg is None else arg.float() for arg in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


@contextmanager
def fast_products(model: Any) -> Iterator[None]:
    """A context for batch work. A processor without 16-bit arithmetic multiplies far faster in float32.

    Weights and activations keep their type: like a 16-bit kernel, this accumulates in float32 and rounds once.
    """
    slow = model.device.type == "cpu" and model.dtype != torch.float32 and not has_bfloat16(model.device)
    # The head is given a slice of the states, for which torch would copy frozen weights once for every row.
    unsliced = model.get_output_embeddings().register_forward_pre_hook(lambda _, states: states[0].contiguous())
    with unsliced, _Float32Products() if slow else nullcontext():
        yield
