"""Swaps the kernels into a small Qwen3-Next of `transformers`, and compares logits and gradients.

    python tools/python/examples/qwen3_next.py

The model is fp32 with random weights. Given fp32 inputs, the kernels must agree to fp32 rounding. Given bf16
inputs, which use the tensor cores, they must agree to bf16 rounding. Without a GPU the `cpu` implementation
stands in for them.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from fla_verify import ops
from torch import Tensor
from transformers.models.qwen3_next import modeling_qwen3_next

qwen: Any = modeling_qwen3_next
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # on the relative errors
PASSED_ON = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")


def adapted(kernel: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """The model also hands its rule keywords that are meant for other layers."""

    def rule(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        o, state = kernel(
            q.to(dtype), k.to(dtype), v.to(dtype), **{n: keywords[n] for n in PASSED_ON if n in keywords}
        )
        return o.to(q.dtype), state

    return rule


def small_model(device: str) -> Any:
    torch.manual_seed(0)
    config = qwen.Qwen3NextConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        layer_types=["linear_attention", "linear_attention", "full_attention"],
        mlp_only_layers=[0, 1, 2],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=48,
        initializer_range=0.1,
    )
    model = qwen.Qwen3NextForCausalLM(config).to(device)
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # as initialised, the state would be forgotten within a token or two
            torch.nn.init.constant_(parameter, -5.0)
    return model


def results(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """The logits of a training step and of a cached decode step, and the gradient.

    The gradient is one vector. Those of A_log and dt_bias are sums over all tokens that nearly cancel:
    just rounding q, k, v and o to bf16, with no kernel swapped, can move them by half.
    """
    model.zero_grad()
    trained = model(tokens, labels=tokens, use_cache=False)
    trained.loss.backward()
    with torch.no_grad():
        cache = model(tokens[:, :-1], use_cache=True).past_key_values
        decoded = model(tokens[:, -1:], past_key_values=cache).logits
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return {"logits": trained.logits.detach(), "decoded logits": decoded, "gradient": gradient}


def main() -> int:
    device, failed = "cuda" if torch.cuda.is_available() else "cpu", False
    torch.backends.cudnn.allow_tf32 = False
    model = small_model(device)
    tokens = torch.randint(64, (2, 150)).to(device)
    names = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"

    def results_with(kernels: list[Callable[..., Any]], dtype: torch.dtype) -> dict[str, Tensor]:
        rules: dict[str, Any] = {
            name: adapted(kernel, dtype) for name, kernel in zip(names, kernels, strict=True)
        }
        with mock.patch.multiple(qwen, **rules):
            return results(model, tokens)

    # Unwrapped, these are plain PyTorch even where flash-linear-attention is installed.
    expected = results_with([inspect.unwrap(getattr(qwen, name)) for name in names], torch.float32)
    for dtype, limit in LIMITS.items():
        got = results_with([ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule], dtype)
        errors = {name: float((got[name] - x).norm() / x.norm()) for name, x in expected.items()}
        listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        print(f"{device}, {dtype}: {listed}; the limit is {limit:.0e}")
        failed |= not all(error <= limit for error in errors.values())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
