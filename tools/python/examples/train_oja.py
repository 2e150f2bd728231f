"""Trains a small gated Oja model through the kernels and through the oracle, and compares the losses.

    python tools/python/examples/train_oja.py [--steps 300]

The task is to name the token seen three places earlier, which only the recurrence can carry. Without a GPU
the `cpu` implementation stands in for the kernels.
"""

import argparse
import sys
from collections.abc import Callable

import fla_verify
import torch
from fla_verify import ops
from torch import Tensor, nn
from torch.nn import functional

Rule = Callable[..., Tensor]
VOCABULARY, TOKENS, BATCH, HEADS, SIZE, DELAY = 16, 80, 4, 2, 16, 3
WIDTH = HEADS * SIZE
LIMIT = 0.02  # on the gap between the smoothed losses, as a share of the first loss


def through_kernels(q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor) -> Tensor:
    return ops.chunk_gated_oja_rule(q, k, v, gv, beta)[0]


def through_oracle(q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor) -> Tensor:
    o: Tensor = fla_verify.oracle("gated_oja_rule", q, k, v, gv=gv, beta=beta, output_final_state=False)
    return o


class Model(nn.Module):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule
        self.token, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.mix, self.step = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, HEADS)
        self.read = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.token(tokens) + self.place
        q, k, v, gate = self.mix(x).unflatten(-1, (4, HEADS, SIZE)).unbind(2)
        v = functional.normalize(v, dim=-1)  # keeps the rule stable
        o = self.rule(
            q.bfloat16(), k.bfloat16(), v.bfloat16(), functional.logsigmoid(gate) / 4, self.step(x).sigmoid()
        )
        logits: Tensor = self.read(o.float().flatten(2))
        return logits


def train(rule: Rule, steps: int, device: str) -> Tensor:
    """The loss at each step. The seed fixes the weights and the data."""
    torch.manual_seed(0)
    model = Model(rule).to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (BATCH, TOKENS)).to(device)
        loss = functional.cross_entropy(model(tokens)[:, DELAY:].flatten(0, 1), tokens[:, :-DELAY].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description="Compares training through the kernels and the oracle.")
    parser.add_argument("--steps", type=int, default=300, help="rounded up to a multiple of 10")
    window = max(1, -(-parser.parse_args(arguments).steps // 10))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, exact = (
        train(rule, 10 * window, device).view(10, window).mean(1)
        for rule in (through_kernels, through_oracle)
    )
    print(f"steps  {device:>7}   oracle")
    for row in range(10):
        print(f"{(row + 1) * window:5}  {ours[row]:7.4f}  {exact[row]:7.4f}")
    gap = float((ours - exact).abs().max() / exact[0])
    print(f"largest gap: {gap:.2%} of the first loss; the limit is {LIMIT:.0%}")
    return 0 if gap <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
