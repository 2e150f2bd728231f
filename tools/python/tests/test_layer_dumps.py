"""Dumps of a convolution, a norm and a pool, as their layers and engines hold them."""

import json

import numpy as np
import pytest
from program import report_of

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def silu(x):
    return x / (1 + np.exp(-x))


def compare(folder, op, tensors, *flags):
    np.savez(folder / "call.npz", **tensors)
    return report_of(folder, "compare", folder / "call.npz", "--op", op, *flags)


def convolution():
    x, weight, state = normal(2, 6, 9), normal(6, 1, 4), normal(2, 6, 3)
    inputs = np.concatenate([state, x], 2)
    y = silu(sum(weight[:, :, w] * inputs[:, :, w : w + 9] for w in range(4)))
    return {"x": x, "weight": weight, "initial_state": state, "y": y, "final_state": inputs[:, :, -3:]}


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_a_convolution_has_its_channels_first_and_a_short_state(tmp_path, factor, verdict):
    call = convolution()
    call["y"][1, 2] *= factor
    assert compare(tmp_path, "conv1d", call, "--set", "activation=silu")["verdict"] == verdict


def test_an_activation_that_the_dump_leaves_out_is_named(tmp_path):
    assert "activation=silu" in compare(tmp_path, "conv1d", convolution())["cases"][0]["cause"]


def test_a_norm_has_heads(tmp_path):
    x, g, weight = normal(2, 5, 3, 8), normal(2, 5, 3, 8), normal(8)
    y = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight * silu(g)
    assert (
        compare(tmp_path, "gated_rms_norm", {"x": x, "g": g, "weight": weight, "y": y})["verdict"] == "pass"
    )


def test_a_state_that_was_saved_after_its_update_is_named(tmp_path):
    call = convolution()
    report = compare(tmp_path, "conv1d", call | {"initial_state": call["final_state"]})
    assert "save a copy of initial_state before the call" in json.dumps(report)
