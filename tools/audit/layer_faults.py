"""Reproduces the faults of docs/layer-kernels.md without fla-verify. It needs a GPU and the libraries.

    python layer_faults.py [WORDS ...]     # only the faults whose names hold one of them, such as mamba_ssm

Each line gives the relative error against float64, for a call that is right and for the faulty one.
transformers calls mamba_ssm if that is installed, so its line needs an environment without it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from engine_faults import Faults, error, find, integers, normal, report
from torch import Tensor

CHANNELS, WIDTH = 80, 4


def fla_convolution(x: Tensor, weight: Tensor, **more: Any) -> Any:
    return find("fla.modules.causal_conv1d.causal_conv1d")(x, weight, **more)


def exact_convolution(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv1d(F.pad(x.double().mT, (WIDTH - 1, 0)), weight.double()[:, None], groups=CHANNELS).mT


def weight_gradient(batch: int) -> float:
    """Two sequences of 16 tokens, in so many batch entries."""
    x, dy, weight = normal(2, 16, CHANNELS), normal(2, 16, CHANNELS), normal(CHANNELS, WIDTH).requires_grad_()
    (exact,) = torch.autograd.grad(exact_convolution(x, weight), weight, dy.double())
    y, _ = fla_convolution(x.view(batch, -1, CHANNELS), weight, cu_seqlens=integers(0, 16, 32))
    junk = [torch.full((n * CHANNELS * WIDTH,), 7.0, device="cuda") for n in (1, 2, 4) * 50]
    del junk  # the backward's buffers come from that memory
    return error(torch.autograd.grad(y, weight, dy.view_as(y))[0], exact.double())


def state_gradient(tokens: int) -> float:
    """A sequence shifts its window by its length, so the gradient is the cotangent shifted back."""
    state, d_final = normal(2, CHANNELS, WIDTH).requires_grad_(), normal(2, CHANNELS, WIDTH)
    y, final = fla_convolution(
        normal(1, tokens + 40, CHANNELS).requires_grad_(),
        normal(CHANNELS, WIDTH),
        initial_state=state,
        output_final_state=True,
        cu_seqlens=integers(0, tokens, tokens + 40),
    )
    (got,) = torch.autograd.grad([y, final], state, [torch.zeros_like(y), d_final])
    return error(got[0], F.pad(d_final[0, :, : WIDTH - tokens], (tokens, 0)).double())


def many_sequences(count: int) -> float:
    x, weight = normal(count, 1, CHANNELS), normal(CHANNELS, WIDTH)
    return error(fla_convolution(x, weight)[0], x.double() * weight.double()[:, -1])


def updated_cache(gap: int) -> float:
    """The caller's cache after a step, with so many elements between its rows."""
    x, cache = normal(2, 1, CHANNELS), normal(2, CHANNELS, WIDTH + gap)[..., :WIDTH]
    exact = torch.cat([cache[..., 1:], x.mT], -1).double()
    find("fla.modules.causal_conv1d.causal_conv1d_update")(x, cache, weight=normal(CHANNELS, WIDTH))
    return error(cache, exact)


def mamba_inputs(dtype: torch.dtype) -> list[Tensor]:
    """x, dt, A, B and C for 20 tokens, with the same values in any type."""
    torch.manual_seed(0)
    x, B, C = (normal(1, 20, 2, 64).to(dtype) for _ in range(3))
    return [x, normal(1, 20, 2).abs().to(dtype), -torch.ones(2, device="cuda") / 8, B, C]


def initial_state_gradient(dtype: torch.dtype) -> float:
    """With no cotangent on the output, it is the final state's times the total decay."""
    x, dt, A, B, C = mamba_inputs(dtype)
    state, d_final = (normal(1, 2, 64, 64, dtype=torch.float32) for _ in range(2))
    y, final = find("mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined")(
        x, dt, A, B, C, 64, initial_states=state.requires_grad_(), return_final_states=True
    )
    (got,) = torch.autograd.grad([y, final], state, [torch.zeros_like(y), d_final])
    return error(got, d_final * (dt.double().sum(1) * A).exp()[..., None, None])


def decayed_state(dt_dtype: torch.dtype) -> float:
    """With x = 0, the final state is the initial one times the total decay."""
    x, dt, A, B, C = mamba_inputs(torch.bfloat16)
    state = normal(1, 2, 64, 64, dtype=torch.float32)
    _, final = find("transformers.models.mamba2.modeling_mamba2.mamba2_chunk_scan")(
        0 * x, dt.to(dt_dtype), A, B, C, 64, initial_states=state, dt_softplus=True, return_final_states=True
    )
    return error(final, state * (F.softplus(dt.double()).sum(1) * A).exp()[..., None, None])


FAULTS: Faults = {
    "fla: the convolution's dweight with offsets in a batch": (weight_gradient, 1, 2),
    "fla: the gradient of an empty sequence's state": (state_gradient, 1, 0),
    "fla: a convolution of over 65,535 sequences": (many_sequences, 65535, 65536),
    "fla: a step on a strided cache": (updated_cache, 0, 4),
    "mamba_ssm: the initial state's gradient": (initial_state_gradient, torch.float32, torch.bfloat16),
    "transformers: a softplus in dt's type": (decayed_state, torch.float32, torch.bfloat16),
}

if __name__ == "__main__":
    report(FAULTS)
