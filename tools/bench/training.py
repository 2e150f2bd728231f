"""Trains three small models, on our kernels and on flash-linear-attention's (FLA's), from the same weights.

    python tools/bench/training.py curves times --results training.json    # on a GPU
    python tools/bench/training.py publish --results training.json --chart docs/training.svg

The models are FLA's GatedDeltaNet and KDA layers and transformers' Qwen3.5, all unedited. They predict the
bytes of Python's standard library. Our side differs by one import, which FLA_VERIFY_BACKEND=0 turns off for
FLA's. The run fails unless our kernels served every call on our side, and none on FLA's.
"""

import argparse
import collections
import contextlib
import importlib
import itertools
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import peer_compile
import torch
from chart import markdown_table, times
from fla_verify import _library
from sweep_calls import DEVICE
from sweep_timing import machine
from torch import Tensor, nn
from training_chart import loss_chart

MODELS, SIDES = ("GatedDeltaNet", "KDA", "Qwen3.5"), ("ours", "FLA")
WIDTH, HEADS, HEAD_SIZE, LAYERS, BYTES = 1024, 16, 128, 2, 256
BATCH, TOKENS, RATE, WARM_UP = 4, 4096, 1e-3, 20
TIMED_STEPS, LAST_STEPS = 7, 20


class Block(nn.Module):
    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(WIDTH), mixer
        widened = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *widened)

    def forward(self, x: Tensor) -> Any:
        x = x + self.mixer(self.norm(x))[0]
        return x + self.mlp(x)


def qwen() -> Any:
    transformers: Any = importlib.import_module("transformers")
    config = transformers.Qwen3_5TextConfig(
        vocab_size=BYTES,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS + 1,
        layer_types=["linear_attention"] * LAYERS + ["full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        linear_num_key_heads=HEADS // 2,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=HEAD_SIZE,
        linear_value_head_dim=HEAD_SIZE,
        use_cache=False,
    )
    return transformers.Qwen3_5ForCausalLM(config)


def new_model(name: str) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        if name == "Qwen3.5":
            return qwen()
        layers: Any = importlib.import_module("fla.layers")
        layer = layers.KimiDeltaAttention if name == "KDA" else layers.GatedDeltaNet
        sizes = {"hidden_size": WIDTH, "num_heads": HEADS, "head_dim": HEAD_SIZE, "expand_v": 1}
        blocks = [Block(layer(**sizes)) for _ in range(LAYERS)]
        return nn.Sequential(
            nn.Embedding(BYTES, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES)
        )


class Training:
    """In bf16 under autocast, with fp32 weights. Every run sees the same batches."""

    def __init__(self, name: str, text: Tensor) -> None:
        self.model, self.text, self.steps = new_model(name), text, 0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), fused=True)
        self.batches = torch.Generator().manual_seed(0)

    def step(self) -> Tensor:
        starts = torch.randint(len(self.text) - TOKENS, (BATCH,), generator=self.batches).tolist()
        tokens = torch.stack([self.text[start : start + TOKENS + 1] for start in starts]).long()
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = RATE * min(1, self.steps / WARM_UP)
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            result = self.model(tokens[:, :-1])
        logits = getattr(result, "logits", result).float()
        loss: Any = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return torch.detach(loss)

    def gradient(self) -> Tensor:
        return torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])


@contextlib.contextmanager
def served_by(side: str, steps: int) -> Iterator[None]:
    launches, run = collections.Counter[bool](), _library._Kernel.run

    def counted(kernel: Any, step: Any, backward: bool, *rest: Any) -> None:
        launches[backward] += 1
        run(kernel, step, backward, *rest)

    switch = {"FLA_VERIFY_BACKEND": str(int(side == "ours"))}
    with mock.patch.dict(os.environ, switch), mock.patch.object(_library._Kernel, "run", counted):
        yield
    expected = LAYERS * steps * (side == "ours")
    if not launches[False] == launches[True] == expected:
        sys.exit(f"our kernels ran {launches[False]} forwards and {launches[True]} backwards, not {expected}")


def tune_among(most: int) -> None:
    """Leaves each kernel of FLA's operators its configurations that are nearest to 4 warps and 2 stages."""
    tuner: Any = importlib.import_module("triton.runtime.autotuner").Autotuner
    prune = tuner.prune_configs

    def distance(config: Any) -> float:
        return float(abs(math.log2(config.num_warps) - 2.4) + abs(config.num_stages - 2.4))

    def pruned(own: Any, arguments: Any) -> Any:
        configs = prune(own, arguments)
        return (
            sorted(configs, key=distance)[:most] if own.base_fn.__module__.startswith("fla.ops") else configs
        )

    tuner.prune_configs = pruned


def compile_ahead(names: list[str], text: Tensor, jobs: int) -> None:
    with peer_compile.listing_kernels():
        for name in names:
            with served_by("FLA", 1):
                Training(name, text).step()
    peer_compile.compile_listed(jobs)


def curves(name: str, text: Tensor, steps: int) -> dict[str, Any]:
    losses, gradients = {}, {}
    for side in SIDES:
        training = Training(name, text)
        with served_by(side, steps):
            first, gradients[side] = training.step(), training.gradient()
            losses[side] = [round(float(x), 4) for x in (first, *(training.step() for _ in range(steps - 1)))]
    difference = float((gradients["ours"] - gradients["FLA"]).norm() / gradients["FLA"].norm())
    return {"losses": losses, "gradient_difference": difference}


def step_times(name: str, text: Tensor) -> dict[str, Any]:
    """Whole steps by the wall clock, with Python and the optimizer."""
    training, milliseconds, peaks = Training(name, text), {}, {}
    for side in SIDES:
        with served_by(side, TIMED_STEPS + 2):
            float(training.step() + training.step())
            torch.cuda.reset_peak_memory_stats()
            ends = [time.perf_counter()]
            for _ in range(TIMED_STEPS):
                training.step().item()
                ends.append(time.perf_counter())
        milliseconds[side] = 1e3 * statistics.median(b - a for a, b in itertools.pairwise(ends))
        peaks[side] = torch.cuda.max_memory_allocated() / 2**30
    return {"ms": milliseconds, "GiB": peaks, "machine": machine()}


def table(results: dict[str, Any]) -> str:
    def row(name: str) -> list[str]:
        own = results[name]
        last = {side: statistics.mean(own["losses"][side][-LAST_STEPS:]) for side in SIDES}
        step, peak, loss = (
            " / ".join(f"{figures[side]:.{digits}f}" for side in SIDES)
            for figures, digits in ((own["ms"], 1), (own["GiB"], 2), (last, 3))
        )
        speed_up = times(own["ms"]["FLA"] / own["ms"]["ours"])
        return [name, step, speed_up, peak, loss, f"{own['gradient_difference']:.2%}"]

    columns = ["Model", "Step, ms", "Speed-up", "Peak GiB", "Final loss", "First gradients differ by"]
    return f"{results[MODELS[0]]['machine']}; ours / FLA's\n\n{markdown_table(columns, map(row, MODELS))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=["curves", "times", "publish"])
    parser.add_argument("--results", type=Path, required=True, help="a JSON file, to which each job adds")
    parser.add_argument("--chart", type=Path, help="where publish draws the loss curves, as SVG")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="those to measure")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--configurations", type=int, help="the most that FLA tunes among, to compile less")
    parser.add_argument("--compilers", type=int, default=os.cpu_count(), help="0 if Triton's cache is full")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}

    if measured := [job for job in arguments.jobs if job != "publish"]:
        importlib.import_module("fla_verify.backend")  # the one line
        peer_compile.prepare_peer()
        if arguments.configurations:
            tune_among(arguments.configurations)
        source = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
        text = torch.frombuffer(bytearray(source), dtype=torch.uint8).to(DEVICE)
        if arguments.compilers:
            compile_ahead(arguments.models, text, arguments.compilers)
        for job, name in itertools.product(measured, arguments.models):
            figures = curves(name, text, arguments.steps) if job == "curves" else step_times(name, text)
            results[name] = results.get(name, {}) | figures
            arguments.results.write_text(json.dumps(results))
            print(f"{name}: {job} done", flush=True)
    if "publish" in arguments.jobs:
        print(table(results))
        if arguments.chart:
            arguments.chart.write_text(loss_chart({name: results[name]["losses"] for name in MODELS}))


if __name__ == "__main__":
    main()
