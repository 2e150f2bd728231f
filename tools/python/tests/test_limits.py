"""Functions that take only some calls, and say so in each of the ways that Python has."""

import fla_verify
import numpy as np
import pytest
from test_numpy import simple_gla

QUICK = {"grads": False, "no_shrink": True, "fail_fast": True, "laws": [], "copies": 1}


def test_a_wrong_head_order_shows_in_a_function_of_one_type_and_one_size():
    @fla_verify.declare(dtypes=["fp16"])
    def tiled(q, k, v, g):
        if q.shape[-1] != 16 or v.shape[-1] != 16:
            raise fla_verify.Unsupported("K and V must be 16")
        q, k = (np.tile(x, (1, 1, v.shape[2] // x.shape[2], 1)) for x in (q, k))
        return simple_gla(q, k, v, g)

    report = fla_verify.check("simple_gla", tiled, **QUICK)
    assert report.verdict == "fail"
    assert "tiled heads" in report.cases[-1]["cause"]


@pytest.mark.parametrize("refusal", [fla_verify.Unsupported, NotImplementedError])
def test_a_decode_function_passes_once_it_is_declared_to_be_one(refusal):
    def decode(q, k, v, g, h0=None):
        if q.shape[1] > 1:
            raise refusal("one token")
        return simple_gla(q, k, v, g, None, h0)

    report = fla_verify.check("simple_gla", decode, K=4, V=4, **QUICK)
    assert report.verdict == "inconclusive"
    assert 'declare(limits=["T<=1"])' in str(report).splitlines()[-1]
    report = fla_verify.check("simple_gla", decode, K=4, V=4, limits=["T<=1"], **QUICK)
    report.assert_ok()
    assert "K = V = 4; T = 1" in str(report).splitlines()[-1]


def test_a_value_error_for_offsets_comes_with_the_limit_that_ends_it():
    def unpacked(q, k, v, g, h0=None, cu_seqlens=None):
        if cu_seqlens is not None:
            raise ValueError("no offsets")
        return simple_gla(q, k, v, g, None, h0)

    report = fla_verify.check("simple_gla", unpacked, K=4, V=4, **QUICK)
    assert "--limit without=cu_seqlens" in report.cases[-1]["fix"]
    fla_verify.check("simple_gla", unpacked, K=4, V=4, limits=["without=cu_seqlens"], **QUICK).assert_ok()


def test_gates_of_zero_alone_are_not_enough():
    def without_decay(q, k, v, g, h0=None):
        if g.any():
            raise fla_verify.Unsupported("no decay")
        return simple_gla(q, k, v, g, h0=h0)

    def check(*limits):
        limits = ["K=4 V=4 T<=70 copies=1", *limits]
        return fla_verify.check("simple_gla", without_decay, grads=False, laws="none", limits=limits)

    report = check()
    assert report.verdict == "inconclusive"
    assert "no judged case had g (" in str(report)
    assert "steep gates" in str(report).split("Never judged")[-1]
    assert check("without=g").ok
    assert check("gate=none").ok


def test_one_word_for_values_fixes_the_case_key():
    report = fla_verify.check("simple_gla", simple_gla, cases="T=3 K=4 V=4", values="large", **QUICK)
    assert "values=large" in report.cases[0]["case"]
