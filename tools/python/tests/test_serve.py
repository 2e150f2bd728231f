"""fla_verify.ops.serve, on a GPU where there is one, and else on the CPU emulation of the same kernels."""

import functools

import fla_verify
import pytest

torch = pytest.importorskip("torch")

from fla_verify import _operators, ops  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def kernels(built, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(_operators, "host_library", str(built("lib/libfla_verify_emulated.so")))


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def drafts():
    """Two sequences of three drafts, on a bf16 pool whose slots are padded."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 3, 2, 16, device=DEVICE).bfloat16()
    pool = torch.randn(8, 3, 16, 16, device=DEVICE).bfloat16()[:, :2]
    given = {"q": q, "k": k, "v": v, "g": -torch.rand(2, 3, 2, device=DEVICE), "initial_state": pool}
    return given | {"state_indices": indices([[5, 0, 2], [7, 1, 4]]), "num_accepted_tokens": indices([3, 0])}


step = functools.partial(ops.serve, "gated_delta_rule", use_k_l2norm=True, state_v_first=True)


@pytest.mark.parametrize(
    "line",
    [
        "gated_delta_rule lengths=3,0,2 with=state_indices,num_accepted_tokens state_dtype=bf16 pool=padded",
        "gated_oja_rule B=2 T=5 with=parent_tokens,state_indices "
        "disable_state_update=true output_token_states=true",
        "kda lengths=70,66 with=state_indices,has_initial_state,final_state_indices,checkpoint_offsets "
        "checkpoint_interval=64",
    ],
)
def test_it_passes_verification(line):
    function = functools.partial(ops.serve, line.split()[0])
    cases = f"{line} H=1 K=16 V=24"
    fla_verify.check(
        line.split()[0], function, cases=cases, laws="none", device=DEVICE, backward=False
    ).assert_ok()


def test_fp8_states_are_declined_and_not_failed():
    with pytest.raises(fla_verify.Unsupported, match="no fp8"):
        step(**drafts(), state_dtype=torch.float8_e5m2)


def test_the_cpu_implementation_updates_the_pool_as_the_kernels_do(monkeypatch):
    expected = step(**drafts())
    monkeypatch.setattr(_operators, "host_library", "cpu")
    got = step(**{name: x.cpu() for name, x in drafts().items()})
    torch.testing.assert_close(got, expected, rtol=0.03, atol=0.03, check_device=False)


def test_compiled_code_updates_the_pool():
    given, direct = drafts(), drafts()
    before = direct["initial_state"].clone()
    compiled = torch.compile(lambda given: step(**given), fullgraph=True, backend="aot_eager")
    o, pool = compiled(given)
    assert pool is given["initial_state"]
    torch.testing.assert_close((o, pool), step(**direct), rtol=0, atol=0)
    assert [torch.equal(*slots) for slots in zip(pool, before, strict=True)] == [
        n in (3, 6) for n in range(8)
    ]


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
def test_a_graph_reads_the_indices_when_it_is_replayed():
    given, direct, graph = drafts(), drafts(), torch.cuda.CUDAGraph()
    step(**drafts())
    with torch.cuda.graph(graph):
        captured = step(**given, output_token_states=True)
    for each in (given, direct):
        each["num_accepted_tokens"].copy_(indices([1, 2]))
    graph.replay()
    torch.testing.assert_close(captured, step(**direct, output_token_states=True), rtol=0, atol=0)


def test_outputs_may_be_the_callers():
    given = drafts() | {"disable_state_update": True, "output_token_states": True}
    o, pool, states = step(**given)
    buffer = states.new_zeros(2, 5, 2, 16, 16)
    out = {"o": torch.empty_like(o), "token_states": buffer[:, :3]}
    assert step(**given, out=out)[0] is out["o"]
    torch.testing.assert_close(
        (out["o"], buffer[:, :3], pool), (o, states, drafts()["initial_state"]), rtol=0, atol=0
    )
    assert not buffer[:, 3:].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"out": {"checkpoints": x["v"]}}, "out has checkpoints"),
        (lambda x: {"out": {"o": x["v"][:1]}}, "o has shape"),
        (
            lambda x: {
                "out": {"token_states": x["v"].new_empty(1, 3, 2, 16, 16)},
                "output_token_states": True,
            },
            "token_states",
        ),
        (lambda x: {"initial_state": None, "output_final_state": True}, "without initial_state"),
        (lambda x: {"q": x["q"][0]}, "batch axis"),
        (lambda x: {"g": x["g"].requires_grad_()}, "no_grad"),
        (lambda x: {"state_indices": None}, "without state_indices"),
        (lambda x: {"state_indices": x["state_indices"].to("meta")}, "state_indices is on meta"),
        (lambda x: {"checkpoint_interval": 0}, "checkpoint_interval is 0"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_pool_alone(change, message):
    given = drafts()
    with pytest.raises(ValueError, match=message):
        step(**given | change(given))
    assert torch.equal(given["initial_state"], drafts()["initial_state"])


@pytest.mark.parametrize("state_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", ["gated_delta_rule", "kda", "delta_rule", "gla"])
def test_the_usual_form_has_kernels_of_its_own_that_agree_with_the_others(op, state_type):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 6, 320, device=DEVICE).bfloat16().split([128, 128, 64], -1)
    gate_type = torch.bfloat16 if state_type == torch.float32 else torch.float32
    channels = () if op == "gated_delta_rule" else (128,)
    tokens = {"q": q[:, :, None], "k": k[:, :, None], "v": v.unflatten(-1, (2, 32))}
    options = {"use_q_l2norm": op != "gla", "use_k_l2norm": op != "gla", "output_final_state": True}
    if op != "delta_rule":
        tokens["g"] = -torch.rand(1, 6, 2, *channels, device=DEVICE).to(gate_type)
    if op in ("gated_delta_rule", "kda"):
        tokens["beta"] = torch.randn(1, 6, 2, device=DEVICE).to(gate_type)
        options |= {"beta_is_logit": True, "A_log": torch.randn(2, device=DEVICE)}
        options |= {"dt_bias": torch.randn(2, *channels, device=DEVICE).to(state_type)}
        options |= {"lower_bound": -5.0} if state_type == torch.bfloat16 else {}
    one_each = {name: x.transpose(0, 1) for name, x in tokens.items()}
    slots = indices([4, -1, 0, 2, 1, 3])
    for given in (
        one_each,
        one_each
        | {"has_initial_state": slots > 0, "state_indices": slots[:, None], "num_accepted_tokens": slots * 0},
        tokens
        | {
            "cu_seqlens": indices([0, 3, 3, 5]),
            "state_indices": slots[:3],
            "token_state_indices": indices([[1, -1, 4, 5, 2, 3]]),
        },
    ):
        pool = torch.randn(6, 2, 128, 32, device=DEVICE).to(state_type)
        o, state = ops.serve(op, **given, **options, initial_state=pool.mT.contiguous(), state_v_first=True)
        close = {"rtol": 1e-5 if state_type == torch.float32 else 2**-7, "atol": 1e-5}
        expected = ops.serve(op, **given, **options, initial_state=pool)
        torch.testing.assert_close(o, expected[0], rtol=2**-7, atol=1e-5)
        torch.testing.assert_close(state.mT, expected[1], **close)
