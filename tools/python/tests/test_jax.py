import fla_verify
import pytest

jax = pytest.importorskip("jax")
jnp = jax.numpy

CASE = "B=2 T=70 H=2 K=8 V=6 gate=weak"


def scan(q, k, v, g, beta, initial_state, detach=False):
    def step(state, token):
        q, k, v, g, beta = (x.astype(jnp.float32) for x in token)
        state = state * jnp.exp(g)[..., None, None]
        read = jnp.einsum("bhk,bhkv->bhv", k, jax.lax.stop_gradient(state) if detach else state)
        state += k[..., None] * (beta[..., None] * (v - read))[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5

    state, o = jax.lax.scan(step, initial_state, [x.swapaxes(0, 1) for x in (q, k, v, g, beta)])
    return o.swapaxes(0, 1), state


def test_a_jitted_scan_passes_with_gradients():
    report = fla_verify.check("gated_delta_rule", jax.jit(scan), cases=CASE, laws="repeatability")
    report.assert_ok()
    assert {tensor["status"] for tensor in report.cases[0]["tensors"]} == {"pass"}
    assert "JAX" in report.to_json()


def test_a_stopped_gradient_fails_where_the_outputs_pass():
    def detached(q, k, v, g, beta, initial_state):
        return scan(q, k, v, g, beta, initial_state, detach=True)

    report = fla_verify.check("gated_delta_rule", detached, cases=CASE, laws="none", no_shrink=True)
    statuses = {tensor["name"]: tensor["status"] for tensor in report.cases[0]["tensors"]}
    assert (statuses["o"], statuses["dv"]) == ("pass", "fail")
