"""Two limits of PyTorch's fused attention on a GPU, against float64. The second ends the process."""

import torch
import torch.nn.functional as F
from torch import Tensor

T, H, D = 128, 2, 64


def gradient(q: Tensor, k: Tensor, v: Tensor, do: Tensor) -> Tensor:
    q = q.detach().requires_grad_()
    return torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, is_causal=True), q, do)[0]


def placed(tensors: list[Tensor], token_stride: int, offset: int) -> list[Tensor]:
    """Side by side in one buffer, as a fused projection leaves them."""
    memory = tensors[0].new_full((T * token_stride + offset,), torch.nan)
    strides = (T * token_stride, D, token_stride, 1)
    return [memory.as_strided(x.shape, strides, offset + i * H * D).copy_(x) for i, x in enumerate(tensors)]


def main() -> None:
    torch.manual_seed(0)
    tensors = [torch.randn(1, H, T, D, device="cuda").bfloat16() for _ in range(4)]
    exact = gradient(*(x.double() for x in tensors))
    near, far = 4 * H * D, 2**31 // 120 // 64 * 64
    for name, layout in {"near": (near, 0), "past element 2^31": (far, 0), "misaligned": (near, 1)}.items():
        dq = gradient(*placed(tensors, *layout))
        print(f"{name}: dq is off by {float((dq - exact).norm() / exact.norm()):.2g}", flush=True)


if __name__ == "__main__":
    main()
