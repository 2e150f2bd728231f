"""The gated delta rule that transformers ships for Qwen3-Next."""

import fla_verify
import pytest

qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")


def adapted(function):
    def kernel(q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False):
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        options = {"initial_state": initial_state, "output_final_state": output_final_state}
        return function(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **options)

    return kernel


def test_the_chunked_form_passes_the_suite():
    fla_verify.check(
        "gated_delta_rule", adapted(qwen.torch_chunk_gated_delta_rule), K=16, V=8, laws="none"
    ).assert_ok()


def test_the_recurrent_form_passes():
    cases = [
        "T=1 B=3",
        "T=70 H=2 HV=6 gate=weak dtype=fp32",
        "T=20 use_q_l2norm=true use_k_l2norm=true dtype=fp16",
    ]
    fla_verify.check(
        "gdn", adapted(qwen.torch_recurrent_gated_delta_rule), cases=cases, K=16, V=8
    ).assert_ok()


@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"])
def test_both_swallow_scale(name):
    def forwarding(q, k, v, g, beta, **kwargs):
        return getattr(qwen, name)(q, k, v, g=g, beta=beta, **kwargs)

    settings = {"framework": "torch", "grads": False, "no_shrink": True, "laws": "none"}
    assert fla_verify.check("gdn", forwarding, cases="T=9 K=16 V=8", **settings).ok
    report = fla_verify.check("gdn", forwarding, cases="T=9 K=16 V=8 scale=0.05", **settings)
    assert report.verdict == "fail"
    assert "scale" in report.cases[0]["printed"]
