"""Trains a small Gated DeltaNet on bytes of Python source, and writes the statistics of its activations.

    python tools/activations/train.py --seconds 150 --out tools/activations/trained.json

The layers are those of Qwen3-Next, with Mamba's initial gates. The text is the source of PyTorch.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from fla_verify import ops
from measure import Statistics, add_heads
from torch import Tensor, nn
from torch.nn import functional

KEY_HEADS, VALUE_HEADS, HEAD_SIZE, WIDTH = 2, 4, 128, 512
PEAK_RATE, WARMUP = 3e-3, 0.03


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.widths = [HEAD_SIZE * heads for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)]
        mixed, values = sum(self.widths), self.widths[-1]
        self.norm, self.head_norm, self.mlp_norm = (nn.RMSNorm(n) for n in (WIDTH, HEAD_SIZE, WIDTH))
        self.project = nn.Linear(WIDTH, mixed + values + 2 * VALUE_HEADS, bias=False)
        self.convolve = nn.Conv1d(mixed, mixed, 4, groups=mixed, padding=3, bias=False)
        self.a_log = nn.Parameter(torch.empty(VALUE_HEADS).uniform_(1, 16).log())
        step = torch.empty(VALUE_HEADS).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(step.expm1().log())
        self.out = nn.Linear(values, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.seen: dict[str, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        widths = [sum(self.widths), self.widths[-1], VALUE_HEADS, VALUE_HEADS]
        mixed, z, a, b = self.project(self.norm(x)).split(widths, -1)
        mixed = functional.silu(self.convolve(mixed.mT)[..., : x.shape[1]]).mT.contiguous()
        q, k, v = (torch.unflatten(part, -1, (-1, HEAD_SIZE)) for part in torch.split(mixed, self.widths, -1))
        g, beta = -self.a_log.exp() * functional.softplus(a.float() + self.dt_bias), b.sigmoid()
        o, _ = ops.chunk_gated_delta_rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)
        if not self.training:
            self.seen = {"g": g, "beta": beta, "k": functional.normalize(k.float(), dim=-1), "v": v}
            o.register_hook(lambda gradient: self.seen.update(do=gradient))
        x = x + self.out(self.head_norm(o.float()).flatten(2) * functional.silu(z))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return torch.add(x, self.down(functional.silu(gate) * up))


def read_text(most: int) -> Tensor:
    text = bytearray()
    for path in sorted(Path(torch.__file__).parent.rglob("*.py")):
        text += path.read_bytes() if len(text) < most else b""
    return torch.frombuffer(text, dtype=torch.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = read_text(given.batch << 22).to(device)
    layers = [Layer() for _ in range(given.layers)]
    model = nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)).to(
        device
    )
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def backward() -> Tensor:
        starts = torch.randint(len(text) - given.tokens - 1, (given.batch, 1), device=device)
        tokens = text[starts + torch.arange(given.tokens + 1, device=device)].long()
        with torch.autocast(device, torch.bfloat16):
            loss: Any = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        return torch.as_tensor(loss.detach())

    start, steps = time.monotonic(), 0
    while (done := (time.monotonic() - start) / given.seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = PEAK_RATE * min(done / WARMUP, 0.55 + 0.45 * math.cos(math.pi * done))
        loss = backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        if (steps := steps + 1) % 200 == 0:
            print(f"step {steps}: {loss / math.log(2):.2f} bits a byte", flush=True)

    model.eval()
    loss = backward()
    statistics: Statistics = {}
    for layer in layers:
        for name, tensor in layer.seen.items():
            add_heads(statistics, name, tensor.detach())
    about = {
        "parameters": sum(p.numel() for p in model.parameters()),
        "steps": steps,
        "batch": given.batch,
        "tokens": given.tokens,
        "head_size": HEAD_SIZE,
        "bits_per_byte": round(float(loss) / math.log(2), 2),
    }
    lines = [
        f" {json.dumps(name)}: {json.dumps(value)}" for name, value in ({"model": about} | statistics).items()
    ]
    given.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
