"""Each preset calls a function with its engine's parameter list, and what it passes there matters."""

import fla_verify
import pytest
from program import report_of

torch = pytest.importorskip("torch")

import engines  # noqa: E402

SMALL = {"H": 1, "HV": 2, "K": 4, "V": 4, "device": "cpu", "no_shrink": True}
FUSED = "gate_dtype=dtype beta_is_logit=true with=A_log,dt_bias,state_indices"
POOLED = "lengths=70,3,130 pool=padded with=state_indices"


def judged(report):
    return {
        tensor["name"] for case in report.cases for tensor in case["tensors"] if tensor["status"] == "pass"
    }


@pytest.mark.parametrize(
    ("op", "preset", "function", "outputs"),
    [
        ("gdn", "vllm-decode", engines.vllm_update, ""),
        ("gdn", "vllm-decode", engines.vllm_packed_decode, ""),
        ("kda", "sglang-decode", engines.sglang_update, ""),
        ("gdn", "flashinfer", engines.flashinfer_prefill, "checkpoints"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_correct_kernel_passes_the_suite(op, preset, function, outputs):
    longest = "T<=66" if outputs else "T<=3"
    report = fla_verify.check(op, function, convention=preset, laws="none", limits=[longest], **SMALL)
    report.assert_ok()
    assert judged(report) == {"o", "final_state", *outputs.split()}


def repacked(pool):
    """As a kernel sees it that takes the slots to follow each other without a gap."""
    return pool.as_strided(pool.shape, pool.contiguous().stride())


@pytest.mark.parametrize(
    ("preset", "function", "case", "spoil"),
    [
        ("vllm", engines.vllm_prefill, "T=9", lambda c: {"core_attn_out": c.core_attn_out.clone()}),
        (
            "vllm",
            engines.vllm_prefill,
            "lengths=130,70 with=checkpoint_offsets",
            lambda c: {"checkpoint_offsets": c.checkpoint_offsets.clamp(max=1)},
        ),
        (
            "vllm-decode",
            engines.vllm_update,
            f"B=3 T=1 {FUSED}",
            lambda c: {"initial_state": c.initial_state.clone()},
        ),
        (
            "vllm-decode",
            engines.vllm_update,
            f"B=3 T=1 {FUSED} layout=paged",
            lambda c: {"initial_state": repacked(c.initial_state)},
        ),
        (
            "vllm-decode",
            engines.vllm_update,
            f"B=3 T=1 {FUSED} index_dtype=int64",
            lambda c: {"ssm_state_indices": c.ssm_state_indices.view(torch.int32)[:3]},
        ),
        (
            "vllm-decode",
            engines.vllm_update,
            f"B=3 T=1 {FUSED} allow_neg_eigval=true",
            lambda c: {"beta_scale": 1},
        ),
        (
            "vllm-speculative",
            engines.vllm_update,
            f"B=2 T=3 {FUSED},num_accepted_tokens state_dtype=bf16",
            lambda c: {"num_accepted_tokens": None},
        ),
        (
            "sglang",
            engines.sglang_prefill,
            f"{POOLED},checkpoint_offsets state_dtype=bf16",
            lambda c: {"track_chunk_idx": c.track_chunk_idx - 1},
        ),
        (
            "vllm-speculative",
            engines.vllm_update,
            f"lengths=2,3 {FUSED} output_token_states=true disable_state_update=true",
            lambda c: {"cu_seqlens": c.cu_seqlens.new_tensor([0, 3, 5])},
        ),
        (
            "sglang",
            engines.sglang_prefill,
            "B=2 T=65 with=state_indices return_intermediate_states=true disable_state_update=true",
            lambda c: {"inplace_update": True},
        ),
        (
            "flashinfer-decode,state=kv",
            engines.flashinfer_decode,
            "B=2 T=1 gate_dtype=dtype beta_is_logit=true with=A_log,dt_bias",
            lambda c: {"state": c.state.clone()},
        ),
        (
            "flashinfer-speculative",
            engines.flashinfer_mtp,
            f"B=3 T=4 {FUSED},token_state_indices",
            lambda c: {"ssm_state_indices": c.ssm_state_indices.flip(1)},
        ),
        (
            "flashinfer-speculative",
            engines.flashinfer_pretranspose,
            f"B=2 T=3 {FUSED} output_token_states=true state_dtype=bf16 layout=fused",
            lambda c: {"intermediate_states_buffer": None},
        ),
        (
            "sglang-decode",
            engines.sglang_update,
            f"B=3 T=1 {FUSED} pool=padded",
            lambda c: {"initial_state_indices": c.initial_state_indices % len(c.initial_state_source)},
        ),
        (
            "sglang-speculative",
            engines.sglang_update,
            f"lengths=3,2 {FUSED} output_token_states=true",
            lambda c: {"intermediate_state_indices": torch.arange(2)},
        ),
        (
            "sglang-speculative",
            engines.sglang_update,
            f"lengths=6,4 {FUSED},parent_tokens output_token_states=true disable_state_update=true",
            lambda c: {"retrieve_parent_token": None},
        ),
        (
            "flashinfer",
            engines.flashinfer_prefill,
            "lengths=130,64 checkpoint_interval=64 state_dtype=fp8_e4m3",
            lambda c: {"checkpoint_cu_starts": c.checkpoint_cu_starts * 0},
        ),
        (
            "flashinfer-decode",
            engines.flashinfer_pretranspose,
            f"B=4 T=1 {FUSED},final_state_indices pool=padded state_dtype=bf16",
            lambda c: {"output_state_indices": None},
        ),
        (
            "flashinfer-speculative",
            engines.flashinfer_mtp,
            f"B=2 T=3 {FUSED}",
            lambda c: {"disable_state_update": None},
        ),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_kernel_that_misuses_an_argument_fails(preset, function, case, spoil):
    settings = {"cases": case, "convention": preset, "laws": "none", **SMALL}
    fla_verify.check("gdn", function, **settings).assert_ok()
    report = fla_verify.check("gdn", engines.spoiled(function, spoil), **settings)
    assert any(tensor["status"] == "fail" for case in report.cases for tensor in case["tensors"]), report


@pytest.mark.parametrize(
    ("preset", "function", "case", "spoil"),
    [
        (
            "sglang-conv1d",
            engines.sglang_convolution,
            "conv1d D=8 lengths=5,1,2,7 with=state_indices,has_initial_state pool=padded",
            lambda c: {"has_initial_state": ~c.has_initial_state},
        ),
        (
            "vllm-conv1d",
            engines.vllm_convolution_update,
            "conv1d D=8 B=4 T=1 with=state_indices pool=padded activation=silu",
            lambda c: {"null_block_id": -1},
        ),
        (
            "vllm-decode",
            engines.vllm_mamba_update,
            "mamba2 B=3 T=1 HV=2 K=8 V=4 with=state_indices,final_state_indices without=D",
            lambda c: {"dst_state_batch_indices": None},
        ),
        (
            "vllm-speculative",
            engines.vllm_mamba_update,
            "mamba2 lengths=3,1,2 K=8 V=4 with=state_indices,num_accepted_tokens,dt_bias dt_softplus=true",
            lambda c: {"state_batch_indices": c.state_batch_indices.flatten()[:9].view(3, 3)},
        ),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_the_presets_call_the_convolution_and_mamba_too(preset, function, case, spoil):
    op, settings = case.split()[0], {"cases": case, "convention": preset, "device": "cpu", "no_shrink": True}
    fla_verify.check(op, function, grads=False, **settings).assert_ok()
    assert fla_verify.check(op, engines.spoiled(function, spoil), **settings).verdict == "fail"


@pytest.mark.parametrize("state_dtype", ["fp32", "bf16"])
def test_a_fresh_sequence_may_not_start_from_its_slot_times_zero(state_dtype):
    def verdict(cleared):
        def kernel(q, k, v, g, beta, initial_state, state_indices, has_initial_state):
            state = cleared(initial_state[state_indices].float(), has_initial_state.view(-1, 1, 1, 1))
            o = step(q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0], state)
            initial_state[state_indices] = state.to(initial_state.dtype)
            return o[:, None]

        case = f"B=3 T=1 with=state_indices,has_initial_state state_dtype={state_dtype}"
        return fla_verify.check("gdn", kernel, cases=case, limits=["T<=1"], **SMALL).verdict

    assert verdict(lambda state, old: state.where(old, 0)) == "pass"
    assert verdict(lambda state, old: state * old) == "fail"


def test_slot_0_takes_padding_only_where_the_convention_says_so():
    case = f"B=3 T=1 {FUSED} pool=padded state_dtype=bf16"
    report = fla_verify.check(
        "gdn", engines.flashinfer_pretranspose, cases=case, convention="flashinfer", **SMALL
    )
    assert report.verdict == "fail"
    assert "--convention flashinfer,padding=scratch" in report.cases[0]["cause"]


def test_decoding_with_one_slot_keeps_to_one_token():
    report = fla_verify.check(
        "gdn", engines.vllm_update, cases=f"T=2 {FUSED}", convention="vllm-decode", **SMALL
    )
    assert report.verdict == "inconclusive"
    assert "T<=1" in report.cases[0]["message"]


def test_a_preset_reaches_a_worker_and_the_replay_line(tmp_path):
    impl = ["--impl", f"{engines.__file__}:sglang_update", "--declare", "device=cpu", "--no-shrink", "-j1"]
    case = ["--case", f"gdn B=2 T=1 K=4 V=4 {FUSED}", "--convention", "sglang-decode,state=kv"]
    (failed,) = report_of(tmp_path, "check", *impl, *case)["cases"]
    assert "--convention sglang-decode,state=kv " in failed["replay"]
    assert failed["cause"].endswith("--convention sglang-decode")


def step(q, k, v, g, beta, state):
    """Updates its state [B, HV, K, V], and returns o. Tokens are [B, HV, ...]."""
    state *= g.float().exp()[..., None, None]
    error = beta[..., None] * (v.float() - (state * k[..., None]).sum(-2))
    state += k[..., None] * error[..., None, :]
    return (state * q[..., None]).sum(-2) * q.shape[-1] ** -0.5


def test_a_function_may_declare_what_a_preset_does():
    def kernel(q, k, v, g, b, state, out, factor):
        out.copy_(step(q, k, v, g, factor * b.float().sigmoid(), state))

    declared = {
        "squeeze": ["T"],
        "in_place": ["initial_state"],
        "implied": ["beta_is_logit"],
        "backward": False,
    }
    settings = {"cases": ["B=3 T=1 beta_is_logit=true layout=fused"], **declared, **SMALL}
    report = fla_verify.check("gdn", kernel, values={"factor": 1}, **settings)
    report.assert_ok()
    assert judged(report) == {"o", "final_state"}
    assert fla_verify.check("gdn", kernel, values={"factor": 2}, **settings).verdict == "fail"
    with pytest.raises(fla_verify.InputError, match="--declare values=factor=1"):
        fla_verify.check("gdn", kernel, **settings)


@pytest.mark.parametrize("state_dtype", ["bf16", "fp8_e5m2"])
def test_a_numpy_function_updates_a_narrow_pool(state_dtype):
    def kernel(q, k, v, g, beta, initial_state, state_indices):
        state = torch.from_numpy(initial_state[state_indices])
        o = step(*(torch.tensor(x[:, 0]) for x in (q, k, v, g, beta)), state)
        initial_state[state_indices] = state.numpy()
        return o[:, None].numpy()

    case = f"B=3 T=1 with=state_indices state_dtype={state_dtype}"
    fla_verify.check("gdn", kernel, cases=case, framework="numpy", laws="none", **SMALL).assert_ok()


@pytest.mark.parametrize("key", [2, "token_states"])
def test_states_for_each_token_are_never_passed_over(key):
    def kernel(q, k, v, g, beta, initial_state):
        state = initial_state.clone()
        o = step(q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0], state)[:, None]
        results = {"o": o, "final_state": state, "token_states": torch.nan * state[:, None]}
        return results if key == "token_states" else tuple(results.values())

    settings = {"grads": False, "limits": ["T<=1"], "laws": "none", **SMALL}
    report = fla_verify.check("gdn", kernel, cases="T=1", **settings)
    assert report.verdict == "inconclusive"
    assert f"--names {key}=token_states" in str(report)
    assert fla_verify.check("gdn", kernel, names={key: "token_states"}, **settings).verdict == "fail"


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_dump_of_an_engines_call_is_read_as_it_was_made(state_dtype, tmp_path):
    torch.manual_seed(0)
    call = {name: torch.randn(1, 5, 2, 8).bfloat16() for name in "qkv"}
    call |= {name: torch.randn(1, 5, 2).bfloat16() for name in "ab"}
    call |= {"A_log": torch.zeros(2), "dt_bias": torch.ones(2), "use_qk_l2norm_in_kernel": True}
    call |= {"softplus_beta": 1.0, "softplus_threshold": 20.0, "disable_state_update": True}
    call |= {
        "cu_seqlens": torch.tensor([0, 3, 5]),
        "retrieve_parent_token": torch.tensor([[-1, 0, 0], [-1, 0, 0]]),
    }
    call |= {
        "initial_state_indices": torch.tensor([3, 1]),
        "intermediate_state_indices": torch.tensor([2, 0]),
    }
    call["initial_state_source"] = torch.randn(4, 2, 8, 8).to(state_dtype)
    call["intermediate_states_buffer"] = torch.zeros(3, 4, 2, 8, 8).to(state_dtype)
    call["o"] = engines.sglang_update(**call)

    def verdicts():
        torch.save(call, tmp_path / "call.pt")
        report = report_of(
            tmp_path, "compare", tmp_path / "call.pt", "--op=gdn", "--convention=sglang-speculative"
        )
        return {tensor["name"]: tensor["status"] for tensor in report["cases"][0]["tensors"]}

    assert verdicts().items() >= {"o": "pass", "token_states": "pass"}.items()
    call["intermediate_states_buffer"][0, 1] = call["intermediate_states_buffer"][0, 0]
    assert verdicts().items() >= {"o": "pass", "token_states": "fail"}.items()


def test_a_model_sets_its_options_where_the_kernel_takes_them():
    def with_options(model, function, convention):
        report = fla_verify.check(
            "kda", function, model=model, convention=convention, laws="none", T=1, **SMALL
        )
        report.assert_ok()
        names = [case["case"] for case in report.cases if case["status"] == "pass"]
        return {word for word in ("use_k_l2norm=true", "lower_bound=-5") if word in names[0]}

    assert with_options("glm-5.3-flash", engines.sglang_update, "sglang-decode") == {
        "use_k_l2norm=true",
        "lower_bound=-5",
    }
    assert with_options("kimi-k3", engines.vllm_update, "vllm-decode") == {"use_k_l2norm=true"}


@pytest.mark.parametrize(
    ("preset", "prefill", "update", "last_step", "ignored"),
    [
        ("vllm-speculative", engines.vllm_prefill, engines.vllm_update, "draft 0:2/1", "num_accepted_tokens"),
        (
            "sglang-speculative",
            engines.sglang_prefill,
            engines.sglang_update,
            "tree 0:4/3",
            "retrieve_parent_token",
        ),
    ],
    ids=["vllm", "sglang"],
)
def test_one_preset_serves_an_engines_scenarios(preset, prefill, update, last_step, ignored):
    steps = f"admit 0 1; prefill 0:5 1:3; decode 0 - 1; draft 0:3/2 1:3/3; {last_step}"
    settings = {"convention": preset, "steps": steps, **SMALL}
    fla_verify.scenarios("gdn", prefill, update, **settings).assert_ok()
    spoiled = engines.spoiled(update, lambda _: {ignored: None})
    assert fla_verify.scenarios("gdn", prefill, spoiled, **settings).verdict == "fail"
