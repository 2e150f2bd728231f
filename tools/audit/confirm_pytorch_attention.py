"""Four faults of PyTorch's fused attention on a GPU, against float64. The last ends the process."""

import torch
import torch.nn.functional as F
from torch import Tensor

T, H, D = 128, 2, 64


def gradient(q: Tensor, k: Tensor, v: Tensor, do: Tensor) -> Tensor:
    q = q.detach().requires_grad_()
    return torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, is_causal=True), q, do)[0]


def show(name: str, tensors: list[Tensor]) -> None:
    exact = gradient(*(x.double() for x in tensors))
    try:
        print(
            f"{name}: dq is off by {float((gradient(*tensors) - exact).norm() / exact.norm()):.2g}",
            flush=True,
        )
    except RuntimeError as error:
        print(f"{name}: {str(error).splitlines()[0]}", flush=True)


def placed(tensors: list[Tensor], token_stride: int, offset: int) -> list[Tensor]:
    """Side by side in one buffer, as a fused projection leaves them."""
    memory = tensors[0].new_full((T * token_stride + offset,), torch.nan)
    strides = (T * token_stride, D, token_stride, 1)
    return [memory.as_strided(x.shape, strides, offset + i * H * D).copy_(x) for i, x in enumerate(tensors)]


def draw(batch: int, tokens: int) -> list[Tensor]:
    return [torch.randn(batch, tokens, H, D, device="cuda").bfloat16().transpose(1, 2) for _ in range(4)]


def main() -> None:
    torch.manual_seed(0)
    q, k, v, do = draw(1, 70)
    show("a first cotangent", [q, k, v, do])
    show("the same with other strides", [q, k, v, do.contiguous()])
    show("65,600 sequences", draw(65600, 2))
    tensors, near, far = draw(1, T), 4 * H * D, 2**31 // 120 // 64 * 64
    for name, layout in {"near": (near, 0), "past element 2^31": (far, 0), "misaligned": (near, 1)}.items():
        show(name, placed(tensors, *layout))


if __name__ == "__main__":
    main()
