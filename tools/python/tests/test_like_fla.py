"""A call of fla_verify.ops does what flash-linear-attention 0.6.2's does, or raises."""

import inspect
import weakref

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _operators, ops  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

STATE = "scale initial_state output_final_state"
L2NORM, BETA = "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel allow_neg_eigval"

# The original's parameters in order and, after the bar, the names that it reads from **kwargs.
SIGNATURES = {
    "chunk_delta_rule": f"q k v beta {STATE} {L2NORM} cu_seqlens cu_seqlens_cpu | chunk_size",
    "fused_recurrent_delta_rule": f"q k v beta {STATE} {L2NORM} cu_seqlens |",
    "chunk_gated_delta_rule": f"q k v g beta {STATE} {L2NORM} {BETA} state_v_first cu_seqlens cu_seqlens_cpu "
    "chunk_indices cp_context return_intermediate_states disable_recompute use_graph max_num_seqs "
    "| use_gate_in_kernel A_log dt_bias transpose_state_layout chunk_size",
    "fused_recurrent_gated_delta_rule": f"q k v g gk gv beta {STATE} {L2NORM} use_gate_in_kernel A_log "
    f"dt_bias {BETA} state_v_first cu_seqlens | transpose_state_layout",
    "chunk_kda": f"q k v g beta {STATE} {L2NORM} use_gate_in_kernel {BETA} safe_gate lower_bound "
    "disable_recompute return_intermediate_states state_v_first cu_seqlens cu_seqlens_cpu cp_context "
    "use_graph max_num_seqs | A_log dt_bias transpose_state_layout chunk_size",
    "fused_recurrent_kda": f"q k v g beta A_log dt_bias {STATE} {L2NORM} use_gate_in_kernel {BETA} "
    "lower_bound state_v_first cu_seqlens | transpose_state_layout",
    "chunk_simple_gla": f"q k v g g_gamma {STATE} state_v_first cu_seqlens cu_seqlens_cpu | chunk_size",
    "fused_recurrent_simple_gla": f"q k v g g_gamma {STATE} reverse state_v_first cu_seqlens out "
    "| transpose_state_layout",
    "chunk_gla": f"q k v g {STATE} state_v_first cu_seqlens cu_seqlens_cpu return_intermediate_states |",
    "fused_recurrent_gla": f"q k v gk gv {STATE} reverse state_v_first cu_seqlens out "
    "| transpose_state_layout",
    "chunk_gated_oja_rule": f"q k v gv beta {STATE} use_q_l2norm use_k_l2norm cu_seqlens cu_seqlens_cpu "
    f"| {L2NORM} chunk_size",
    "fused_recurrent_gated_oja_rule": f"q k v gv beta {STATE} use_q_l2norm use_k_l2norm cu_seqlens "
    f"| {L2NORM}",
    "fused_chunk_based": "q k v scale use_norm |",
    "parallel_path_attn": "q k v w beta g scale cu_seqlens use_cache |",
    "parallel_path_fwd_fn": "q k v o g_cumsum w1 w2 scale L M cu_seqlens BT BS chunk_indices |",
    "chunk_scaled_dot_kkt_fwd": "k g beta cu_seqlens chunk_size output_dtype chunk_indices use_graph |",
    "solve_tril": "A cu_seqlens chunk_indices output_dtype dot_precision method use_graph |",
}
RECURRENCES = [name for name, signature in SIGNATURES.items() if STATE in signature]


@pytest.fixture(autouse=True)
def kernels(built, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))


def inputs(name, tokens=20, V=32):
    """The tensors that the function requires, and its gate and beta."""
    torch.manual_seed(0)

    def unit(width):
        return torch.nn.functional.normalize(torch.randn(1, tokens, 2, width), dim=-1)

    named = {"q": unit(16).bfloat16(), "k": unit(16).bfloat16(), "v": unit(V).bfloat16()}
    parameters = SIGNATURES[name].split()
    channels = (
        (V,) if "oja" in name else (16,) if "kda" in name or "_gla" in name.replace("simple_", "-") else ()
    )
    for gate in [gate for gate in ("g", "gk", "gv") if gate in parameters][:1]:
        named[gate] = -torch.rand(1, tokens, 2, *channels) / 8
    named |= {n: x for n, x in (("beta", torch.rand(1, tokens, 2)), ("w", unit(16))) if n in parameters}
    return {n: x.to(DEVICE) for n, x in named.items()}


def trained(given):
    return {name: x.requires_grad_() for name, x in given.items()}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_names_every_keyword_in_order(name):
    ordered, read = (part.split() for part in SIGNATURES[name].split("|"))
    parameters = inspect.signature(getattr(ops, name)).parameters
    by_position = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert by_position[: len(ordered)] == ordered
    assert set(read) <= set(parameters)
    assert all(p.kind is not p.VAR_KEYWORD for p in parameters.values())


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_a_caller_that_passes_only_named_keywords_loses_none(name):
    given, function = inputs(name), getattr(ops, name)
    given["k"] *= 3
    offsets = torch.tensor([0, 7, 20], device=DEVICE)
    keywords = {L2NORM: True, "cu_seqlens": offsets, "position_ids": offsets}
    o, _ = function(
        **given, **{n: x for n, x in keywords.items() if n in inspect.signature(function).parameters}
    )
    exact = fla_verify.oracle("gdn", **given, use_qk_l2norm_in_kernel=True, cu_seqlens=offsets)[0]
    assert (o - exact).norm() < 0.02 * exact.norm()


RAW = {"use_gate_in_kernel": True, "A_log": torch.zeros(2, device=DEVICE)}
GAMMA = -torch.ones(2, device=DEVICE)


@pytest.mark.parametrize(
    ("name", "keywords", "named"),
    [
        *[
            (name, {"allow_neg_eigval": True}, "use_beta_sigmoid")
            for name in RECURRENCES
            if BETA in SIGNATURES[name]
        ],
        *[
            (name, {"state_v_first": True, "transpose_state_layout": older}, "older name")
            for name in RECURRENCES
            if "transpose_state_layout" in SIGNATURES[name]
            for older in (False, True)
        ],
        ("chunk_kda", RAW | {"safe_gate": True}, "lower_bound is None"),
        ("chunk_kda", RAW | {"safe_gate": True, "lower_bound": -6.0}, "lower_bound is -6"),
        ("chunk_simple_gla", {"g_gamma": GAMMA}, "both g and g_gamma"),
        ("chunk_simple_gla", {"g": None, "g_gamma": GAMMA.clone().requires_grad_()}, "gives it none"),
        ("chunk_gated_oja_rule", {L2NORM: True, "use_q_l2norm": True}, "contradict"),
        ("chunk_gated_delta_rule", {"use_graph": True}, "chunk_gated_delta_rule: use_graph"),
        ("chunk_gated_delta_rule", {"chunk_indices": GAMMA}, "chunk_gated_delta_rule: chunk_indices"),
        ("chunk_kda", {"max_num_seqs": 1}, "chunk_kda: max_num_seqs"),
        ("chunk_kda", {"cp_context": object()}, "chunk_kda: cp_context"),
        ("chunk_kda", {"use_gate_in_kernel": True}, "A_log of zeros"),
        ("chunk_gla", {"return_intermediate_states": True}, "chunk_gla: return_intermediate_states"),
        ("fused_recurrent_gla", {"out": GAMMA}, "fused_recurrent_gla: out"),
    ],
)
def test_what_cannot_mean_the_same_is_refused(name, keywords, named):
    with pytest.raises(fla_verify.InputError, match=named):
        getattr(ops, name)(**inputs(name) | keywords)


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("chunk_gated_delta_rule", "lower_bound"),
        ("fused_recurrent_gated_delta_rule", "lower_bound"),
        ("chunk_delta_rule", "use_beta_sigmoid_in_kernel"),
        ("chunk_delta_rule", "state_v_first"),
        ("chunk_simple_gla", L2NORM),
        ("chunk_simple_gla", "use_gate_in_kernel"),
        ("chunk_simple_gla", "transpose_state_layout"),
    ],
)
def test_a_keyword_that_the_original_lacks_is_not_applied(name, keyword):
    with pytest.raises(TypeError, match=f"{name}.*{keyword}"):
        getattr(ops, name)(**inputs(name), **{keyword: -1})


def test_ojas_false_flag_says_that_the_original_differs():
    given = inputs("chunk_gated_oja_rule")
    given["q"] *= 3
    with pytest.warns(UserWarning, match="normalises q and k whenever"):
        o, _ = ops.chunk_gated_oja_rule(**given, use_qk_l2norm_in_kernel=False)
    assert torch.equal(o, ops.chunk_gated_oja_rule(**given)[0])


def test_a_flag_of_none_is_false():
    assert ops.chunk_gla(**inputs("chunk_gla"), output_final_state=None)[1] is None
    given = inputs("fused_chunk_based")
    assert torch.equal(*(ops.fused_chunk_based(**given, use_norm=flag) for flag in (None, False)))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("name", [name for name in RECURRENCES if "state_v_first" in SIGNATURES[name]])
def test_a_v_first_state_is_contiguous(name, tokens):
    function, given = getattr(ops, name), inputs(name, tokens) | {"output_final_state": True}
    first = torch.randn(1, 2, 16, 32, device=DEVICE)
    o, state = function(**given, initial_state=first.mT.contiguous(), state_v_first=True)
    assert state.is_contiguous()
    torch.testing.assert_close((o, state.mT), function(**given, initial_state=first))


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "chunk_kda",
        "chunk_gla",
        "chunk_gated_oja_rule",
        "fused_recurrent_kda",
        "fused_chunk_based",
        "parallel_path_attn",
    ],
)
def test_results_may_be_changed_in_place(name, watched):
    given = trained(inputs(name))
    options = {"output_final_state": True} if name in RECURRENCES else {}

    def gradients(doubled):
        results = getattr(ops, name)(**given, **options)
        results = [x for x in results if x is not None] if isinstance(results, tuple) else [results]
        return torch.autograd.grad(sum(doubled(x).float().sum() for x in results), list(given.values()))

    with FlopCounterMode(display=False) if watched else torch.enable_grad():
        got = gradients(lambda x: x.mul_(2))
    torch.testing.assert_close(got, gradients(lambda x: x * 2), rtol=0, atol=0)


def test_checkpointing_frees_an_output_that_is_changed_in_place():
    given, memory = trained(inputs("fused_chunk_based")), []

    def loss():
        o = ops.fused_chunk_based(**given)
        memory.append(weakref.ref(o.untyped_storage()))
        return o.mul_(2).float().square().sum()

    value = checkpoint(loss, use_reentrant=False)
    assert memory[0]() is None
    torch.testing.assert_close(*(torch.autograd.grad(x, list(given.values())) for x in (value, loss())))


def test_compiled_code_takes_the_keywords_and_changes_in_place():
    given = trained(inputs("chunk_kda"))
    flags = dict.fromkeys([L2NORM, *BETA.split(), "safe_gate", "state_v_first", "output_final_state"], True)

    def step():
        o, state = ops.chunk_kda(**given, **RAW, **flags, lower_bound=-5.0)
        return o.mul_(2), state

    def gradients(function):
        o, state = function()
        loss = o.float().sum() + state.mul_(3).view(-1)[:100].sum()
        return torch.autograd.grad(loss, list(given.values()))

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled), gradients(step))
