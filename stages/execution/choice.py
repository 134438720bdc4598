"""Chooses the backend for a device: the fastest one that is installed, unless the user names another."""

import logging
from importlib.util import find_spec

import torch

from spd.stages.backends import native
from spd.stages.backends.graphs import CudaRecorder
from spd.stages.backends.interface import BLOCK_SIZE, Backend
from spd.stages.backends.native.backend import NativeBackend
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.torch.flash import FLASH_BLOCK_SIZE, varlen_attention
from spd.stages.errors import InputError
from spd.stages.mixers import AttentionSpec, LatentSpec
from spd.stages.spec import ModelSpec

log = logging.getLogger(__name__)

CHOICES = {"cpu": ("native", "portable", "torch"), "cuda": ("triton", "flash", "torch")}


def obstacle(kernels: str, dtype: torch.dtype, spec: ModelSpec) -> str | None:
    """Returns the reason why these kernels cannot run here with this dtype and model, or None if they can."""
    attending = [mixer for mixer in spec.mixers if isinstance(mixer, AttentionSpec)]
    latents = [mixer.latent for mixer in spec.mixers if isinstance(mixer, LatentSpec)]
    read = [records.width for mixer in spec.mixers for records in mixer.records if records.heads]
    largest_head = max([*latents, *read, *(mixer.head_dim for mixer in attending)], default=0)
    if kernels in ("native", "portable"):
        return "they do not compute in float64" if dtype == torch.float64 else native.MISSING
    if kernels == "triton":
        if find_spec("triton") is None:
            return "Triton is not installed (the `triton` extra has it)"
        if dtype == torch.float64 or largest_head > 512:
            return "they do not compute in float64, or with heads larger than 512"
        if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
            return "they need an NVIDIA GPU, Ampere or newer"
        from spd.stages.backends.triton.toolchain import missing_tools

        return missing_tools()
    if kernels == "flash":
        if any(mixer.sinks for mixer in attending):
            return "flash-attn 2 has no attention sinks"
        if latents or read or spec.fp8_cache:
            return "flash-attn 2 has no latent or sparse attention and no FP8 cache"
        try:
            varlen_attention()
        except ImportError as error:
            return f"flash-attn 2 is not installed, or does not load ({error})"
        if dtype.itemsize != 2 or largest_head > 256 or torch.cuda.get_device_capability() < (8, 0):
            return "flash-attn needs a 16-bit dtype, heads of at most 256, and an Ampere or newer GPU"
    return None


def choose_kernels(wanted: str, device: str, dtype: torch.dtype, spec: ModelSpec, is_here: bool = True) -> str:
    """A GPU that is not here is taken to have what the kernels need."""
    if device == "cuda" and not is_here and wanted in ("auto", *CHOICES[device]):
        return CHOICES[device][0] if wanted == "auto" else wanted
    if wanted == "auto":
        chosen = next(kernels for kernels in CHOICES[device] if obstacle(kernels, dtype, spec) is None)
        if device == "cuda" and chosen != "triton":
            reason = obstacle("triton", dtype, spec)
            log.warning("Using kernels=%s, which is much slower. The Triton kernels cannot run: %s.", chosen, reason)
        return chosen
    if wanted not in CHOICES[device]:
        remedy = f"Use auto, {', '.join(CHOICES[device])}."
        if wanted == "triton":
            remedy += " To try the Triton kernels without a GPU, run `make cuda-standin` in a checkout."
        raise InputError(f"kernels={wanted} does not run on {device}. {remedy}")
    if reason := obstacle(wanted, dtype, spec):
        raise InputError(f"kernels={wanted} cannot be used: {reason}. Use kernels=auto.")
    return wanted


def block_size(kernels: str) -> int:
    return FLASH_BLOCK_SIZE if kernels == "flash" else BLOCK_SIZE


def make_backend(kernels: str, device: torch.device, dtype: torch.dtype, graphs: bool) -> Backend:
    """Only the Triton kernels have `graphs`."""
    if kernels in ("native", "portable"):
        return NativeBackend(dtype, avx2=kernels == "native")
    if kernels == "triton":  # imported here, since Triton is optional
        from spd.stages.backends.triton.backend import TritonBackend
        from spd.stages.backends.triton.kernels.card import Gpu

        return TritonBackend(Gpu(device), dtype, CudaRecorder() if graphs else None)
    return TorchBackend(device, dtype, flash=kernels == "flash")
