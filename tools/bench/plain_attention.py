"""Times cuDNN's plain causal attention at the two PaTH shapes, for scale. Needs PyTorch, Triton and a GPU."""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench  # type: ignore[import-not-found, unused-ignore]

SHAPES = {"path": (4, 4096, 32, 8, 64), "path-long": (1, 16384, 16, 4, 128)}


def attend(inputs: list[torch.Tensor], backward: bool) -> None:
    q, k, v = inputs
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), torch.set_grad_enabled(backward):
        o = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    if backward:
        torch.autograd.grad(o, inputs, q.detach())


def main() -> None:
    for name, (batch, tokens, query_heads, key_heads, size) in SHAPES.items():
        inputs = [
            torch.randn(batch, heads, tokens, size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            for heads in (query_heads, key_heads, key_heads)
        ]
        calls = (functools.partial(attend, inputs, backward) for backward in (False, True))
        forward, both = (do_bench(call, return_mode="median") for call in calls)
        print(f"{name}: {forward:.2f} ms forward, {both:.2f} ms with the backward")


if __name__ == "__main__":
    main()
