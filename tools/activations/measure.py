"""Statistics of one head's inputs, for a trained model's and for those of the verifier's regimes alike.

    python tools/activations/measure.py

prints the range of each statistic over the heads of trained.json, and the regimes that reach into it.
"""

import json
import math
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

TRAINED = Path(__file__).with_name("trained.json")
Statistics = dict[str, list[float]]  # a value for each head

# The key of a case line that sets each tensor's regime.
KEYS = {"g": "gate", "beta": "beta", "k": "keys", "v": "values", "do": "cotangent"}


def _rms(x: Tensor, dim: int | None = None) -> Tensor:
    return x.square().mean(dim).sqrt()


def _spread(sizes: Tensor) -> Tensor:
    return sizes.max() / sizes.median()


def of_head(name: str, x: Tensor) -> dict[str, Tensor]:
    """`x` is [T] or [T, channels]. Keys have unit length."""
    if name == "g":
        decay = -x
        return {"mean decay": decay.mean(), "largest decay": decay.max(), "largest / median": _spread(decay)}
    if name == "beta":
        return {"median": x.median(), "least": x.min(), "largest": x.max()}
    spreads = {"largest / median channel": _spread(_rms(x, 0))}
    if name == "k":
        energy = torch.linalg.svdvals(x).square()
        return spreads | {
            "cosine of neighbours": (x[1:] * x[:-1]).sum(-1).mean(),
            "length of the mean": x.mean(0).norm(),
            "effective rank": energy.sum().square() / energy.square().sum(),
        }
    spreads["largest / median token"] = _spread(_rms(x, 1))
    return spreads | ({"rms": _rms(x), "largest": x.abs().max()} if name == "v" else {})


def add_heads(statistics: Statistics, name: str, tensor: Tensor) -> None:
    """Of the first batch entry."""
    for head in tensor[0].double().cpu().unbind(1):
        for statistic, value in of_head(name, head).items():
            statistics.setdefault(f"{name}: {statistic}", []).append(float(f"{value:.3g}"))


def of_regime(name: str, regime: str, tokens: int, size: int) -> Statistics:
    line = f"gdn T={tokens} H=8 K={size if name == 'k' else 1} V={size if name in ('v', 'do') else 1}"
    statistics: Statistics = {}
    with tempfile.TemporaryDirectory() as folder:
        command = ["fla-verify", "export", "--out", folder, "--case", f"{line} {KEYS[name]}={regime}"]
        subprocess.run(command, check=True, capture_output=True)
        add_heads(statistics, name, load_file(next(Path(folder).glob("*.safetensors")))[name])
    return statistics


def main() -> None:
    trained = json.loads(TRAINED.read_text())
    model = trained.pop("model")
    listing = subprocess.run(["fla-verify", "list", "regimes"], check=True, capture_output=True, text=True)
    regimes: dict[str, Statistics] = {}  # by statistic, then by regime
    for name, key in KEYS.items():
        for regime in re.findall(rf"^  {key}=(\w+) (?!\*)", listing.stdout, re.MULTILINE):
            for statistic, values in of_regime(name, regime, model["tokens"], model["head_size"]).items():
                regimes.setdefault(statistic, {})[regime] = [x for x in values if math.isfinite(x)]

    print("| Statistic | Least | Median | Largest | Regimes in that range | Range of all regimes |")
    print("|---|---|---|---|---|---|")
    for statistic, heads in trained.items():
        least, largest = min(heads), max(heads)
        inside = [
            name for name, values in regimes[statistic].items() if any(least <= x <= largest for x in values)
        ]
        reach = [x for values in regimes[statistic].values() for x in values]
        cells = [
            least,
            sorted(heads)[len(heads) // 2],
            largest,
            ", ".join(inside),
            f"{min(reach):g} to {max(reach):g}",
        ]
        print(f"| {statistic} | {' | '.join(x if isinstance(x, str) else f'{x:g}' for x in cells)} |")


if __name__ == "__main__":
    main()
