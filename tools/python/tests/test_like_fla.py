"""A call of fla_verify.ops does what flash-linear-attention 0.6.2's does, or raises."""

import inspect
import itertools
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
    "parallel_based": "q k v scale use_norm |",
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
OFFSETS = torch.tensor([0, 7, 20], device=DEVICE)
TRAINED = torch.zeros(1, 2, 16, 32, device=DEVICE, requires_grad=True)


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
        ("chunk_kda", {"use_graph": True, "max_num_seqs": 3, "cu_seqlens": OFFSETS}, "max_num_seqs is 3"),
        ("chunk_gated_delta_rule", {"use_gate_in_kernel": True}, "A_log of zeros"),
        ("chunk_gla", {"return_intermediate_states": True, "initial_state": TRAINED}, "no_grad"),
        ("fused_recurrent_gla", {"out": GAMMA}, "fused_recurrent_gla: out has shape"),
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


def test_keywords_that_steer_the_originals_kernels_change_nothing():
    given = inputs("chunk_gated_delta_rule") | {"cu_seqlens": OFFSETS}
    for keywords in ({"use_graph": True, "max_num_seqs": 2}, {"chunk_indices": OFFSETS}):
        assert torch.equal(ops.chunk_gdn(**given, **keywords)[0], ops.chunk_gated_delta_rule(**given)[0])
    A = given["k"].float() / 8
    assert torch.equal(
        ops.solve_tril(A, dot_precision="tf32", method="recursive_doubling"), ops.solve_tril(A)
    )
    with pytest.raises(fla_verify.InputError, match="dot_precision"):
        ops.solve_tril(A, dot_precision="fast")


@pytest.mark.parametrize("lower_bound", [None, -3.0])
def test_a_gate_is_the_same_inside_and_outside_the_kernel(lower_bound):
    given, bias = inputs("fused_recurrent_kda"), torch.randn(32, device=DEVICE)
    for A_log in (None, GAMMA):
        raw = {"A_log": A_log, "dt_bias": bias, "lower_bound": lower_bound}
        inside = ops.fused_recurrent_kda(**given, **raw, use_gate_in_kernel=True)
        outside = ops.fused_recurrent_kda(**given | {"g": ops.fused_kda_gate(given["g"], **raw)})
        torch.testing.assert_close(inside, outside)
    given, raw = inputs("fused_recurrent_gated_delta_rule"), {"A_log": GAMMA, "dt_bias": bias[:2]}
    outside = ops.fused_recurrent_gdn(**given | {"g": ops.fused_gdn_gate(given["g"], **raw)})
    torch.testing.assert_close(ops.fused_recurrent_gdn(**given, **raw, use_gate_in_kernel=True), outside)


def test_out_gets_the_output():
    given, out = inputs("fused_recurrent_gla"), torch.empty(1, 20, 2, 32, dtype=torch.bfloat16, device=DEVICE)
    expected, _ = ops.fused_recurrent_gla(**given)
    for _ in range(2):
        assert ops.fused_recurrent_gla(**given, out=out.zero_())[0] is out
        assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("name", "wide", "result"),
    [
        ("chunk_gla", "k", torch.bfloat16),
        ("chunk_gated_delta_rule", "q", torch.float32),
        ("fused_recurrent_gated_delta_rule", "q", torch.bfloat16),
    ],
)
def test_types_may_be_mixed(name, wide, result):
    given = inputs(name)
    expected = getattr(ops, name)(**given)[0].float()
    given[wide] = given[wide].float().requires_grad_()
    o = getattr(ops, name)(**given)[0]
    assert o.dtype == result
    assert (o - expected).norm() < 0.01 * expected.norm()
    assert torch.autograd.grad(o.sum(), given[wide])[0].dtype == torch.float32


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_beta_for_each_value_channel(tokens, monkeypatch):
    given = {name: x.float() for name, x in inputs("fused_recurrent_gated_delta_rule", tokens, 8).items()}
    given |= {"beta": torch.rand_like(given["v"]), "initial_state": torch.randn(1, 2, 8, 16, device=DEVICE)}

    def results(device):
        own = trained({name: x.detach().to(device) for name, x in given.items()})
        o, state = ops.fused_recurrent_gdn(**own, output_final_state=True, state_v_first=True)
        assert state.is_contiguous()
        return o, state, *torch.autograd.grad(o.square().sum() + state.square().sum(), list(own.values()))

    on_kernels = results(DEVICE)
    monkeypatch.setattr(_operators, "host_library", "cpu")
    torch.testing.assert_close(on_kernels, results("cpu"), rtol=1e-4, atol=1e-4, check_device=False)


def test_parallel_based_takes_wide_heads():
    line = "based T=260 H=1 HQ=2 K=24 V=8 dtype=fp32"
    fla_verify.check(
        "based", ops.parallel_based, cases=line, laws="none", device=DEVICE, omit=["z"]
    ).assert_ok()


@pytest.mark.parametrize(("chunk_size", "offsets"), [(None, None), (32, [0, 33, 70])])
def test_intermediate_states_are_those_that_enter_each_chunk(chunk_size, offsets):
    given, size = inputs("chunk_kda", 70), chunk_size or 64
    bounds = list(itertools.pairwise(offsets or [0, 70]))
    first = torch.randn(len(bounds), 2, 32, 16, device=DEVICE)
    options = {"state_v_first": True, "output_final_state": True}
    packing = {"cu_seqlens": offsets and torch.tensor(offsets, device=DEVICE), "initial_state": first}
    o, final, states = ops.chunk_kda(
        **given, **options, **packing, return_intermediate_states=True, chunk_size=chunk_size
    )
    expected = [
        ops.chunk_kda(
            **{name: x[:, begin:stop] for name, x in given.items()}, **options, initial_state=first[n, None]
        )[1]
        for n, (begin, end) in enumerate(bounds)
        for stop in range(begin, end, size)
    ]
    close = {"rtol": 0.02, "atol": 0.02}
    torch.testing.assert_close(states, torch.stack(expected, 1).bfloat16(), **close)
    torch.testing.assert_close((o, final), ops.chunk_kda(**given, **options, **packing), **close)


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
