"""Context-parallel functions, judged on ranks that the verifier launches."""

import os
import signal
import subprocess
import time
from pathlib import Path

import fla_verify
import pytest

torch = pytest.importorskip("torch")

# The function below has one of these faults, by its key size. Those that end the ranks come before others.
FAULTS = {3: "undecayed", 4: "crash", 5: "hang", 6: "raise", 7: "no wait", 9: "local gradient", 10: "chatty"}


def gated_attention(folder):
    """Simple GLA, whose ranks gather each other's states and decays. It notes its processes in the folder."""
    distributed = torch.distributed

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, own, fault):
            ctx.fault, gathered = fault, own.new_zeros(distributed.get_world_size(), *own.shape)
            work = distributed.all_gather(list(gathered), own, async_op=True)
            (work if fault != "no wait" else distributed.barrier(async_op=True)).wait()
            return gathered

        @staticmethod
        def backward(ctx, cotangent):
            total = cotangent.clone()
            if ctx.fault != "local gradient":
                distributed.all_reduce(total)
            return total[distributed.get_rank()], None

    def attend(q, k, v, g, initial_state, rank, world_size):
        (folder / str(os.getpid())).touch()
        fault = FAULTS.get(k.shape[-1])
        if rank == 2 and fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1 and fault == "hang":
            (folder / str(subprocess.Popen(["sleep", "600"]).pid)).touch()
            time.sleep(600)
        if rank == 3 and fault == "raise":
            raise KeyError("planted")
        if fault == "chatty":
            distributed.all_reduce(v.detach().clone())
        q, k, v, sums = q.double() * k.shape[-1] ** -0.5, k.double(), v.double(), g.double().cumsum(1)
        written = torch.einsum("bthk,bthv,bth->bhkv", k, v, (sums[:, -1:] - sums).exp())
        states, decays = Gather.apply(written, fault), Gather.apply(sums[:, -1, :, None, None].exp(), fault)
        starts = [initial_state + 0 * (states * decays).sum(0)]
        for state, decay in zip(states, decays, strict=True):
            starts.append(starts[-1] * (1 if fault == "undecayed" else decay) + state)
        weights = (sums.mT[..., None] - sums.mT[..., None, :]).tril().exp().tril()
        o = torch.einsum("bihk,bjhk,bhij,bjhv->bihv", q, k, weights, v)
        o = o + torch.einsum("bthk,bth,bhkv->bthv", q, sums.exp(), starts[rank])
        return o, starts[-1] if rank == world_size - 1 else None

    return attend


def is_running(process):
    stat = Path(f"/proc/{process}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_each_fault_of_a_rank_is_its_case_s_status(tmp_path):
    report = fla_verify.check(
        "simple_gla",
        gated_attention(tmp_path),
        cases=[f"B=2 T=20 K={keys} V=4 gate=weak dtype=fp32" for keys in (*FAULTS, 8)],
        ranks=4,
        constant_traffic=True,
        timeout=5,
        laws="none",
        no_shrink=True,
    )
    cases = dict(zip([*FAULTS.values(), "none"], report.cases, strict=True))
    statuses = {fault: case["status"] for fault, case in cases.items()}
    assert statuses == dict.fromkeys(cases, "fail") | {"crash": "crash", "hang": "timeout", "none": "pass"}
    for words in (
        "rank 2 was killed by SIGKILL",
        "no answer from ranks 0, 1, 2, 3 within 5 s",
        "rank 3: KeyError: 'planted'",
        "for twice the tokens",
    ):
        assert words in report.to_json()
    processes = [path.name for path in tmp_path.iterdir()]
    assert len(processes) > 8 and not any(map(is_running, processes))


def test_the_command_judges_a_function_that_takes_a_context(program):
    declared = ["ranks=2", "cp_layout=zigzag", "constant_traffic=true"]
    done = program(
        *("check", "--impl=fla_verify.ops:chunk_kda", "--laws=none", "--jobs=1"),
        *(f"--declare={declaration}" for declaration in declared),
        "--case=kda lengths=5,0,70,12 HV=2 K=8 V=4 gate=weak with=A_log,dt_bias",
        "--case=kda B=3 T=7 K=4 V=8 dtype=fp32",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 ranks over gloo, zigzag" in done.stdout


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"ranks": 0}, "from 1 to 64"),
        ({"constant_traffic": True}, "without ranks"),
        ({"ranks": 2, "in_place": ["initial_state"]}, "in_place"),
        ({"ranks": 2, "timeout": "soon"}, "seconds"),
    ],
)
def test_what_ranks_cannot_do_is_an_error(declared, words):
    with pytest.raises(fla_verify.InputError, match=words):
        fla_verify.check("simple_gla", lambda q, k, v, g: torch.ones(1), **declared)
