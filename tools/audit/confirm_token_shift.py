"""flash-linear-attention's token_shift with an empty sequence, against its naive function in float64.

It needs a GPU. An empty sequence must keep its cache, and pass that cache's gradient through.
"""

import importlib

import torch


def main() -> None:
    kernel = importlib.import_module("fla.modules.token_shift").token_shift
    naive = importlib.import_module("fla.modules.token_shift.naive").naive_token_shift
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that torch.empty gives NaN
    torch.manual_seed(0)
    x, cache = torch.randn(1, 8, 16, device="cuda"), torch.randn(3, 16, device="cuda")
    offsets = torch.tensor([0, 5, 5, 8], device="cuda")
    results = []
    for function, dtype in (kernel, torch.float32), (naive, torch.float64):
        leaf = cache.to(dtype, copy=True).requires_grad_()
        y, final = function(x.to(dtype), cu_seqlens=offsets, cache=leaf, output_cache=True)
        results.append((final.detach(), torch.autograd.grad(y.sum() + final.sum(), leaf)[0]))
    for name, theirs, exact in zip(("final cache", "cache's gradient"), *results, strict=True):
        print(
            f"largest error of the {name} for lengths 5, 0 and 3: {(theirs - exact).abs().amax(1).tolist()}"
        )


if __name__ == "__main__":
    main()
