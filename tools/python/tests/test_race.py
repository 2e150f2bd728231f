"""tools/bench/race.py and its tables, on the CPU, against stand-ins that have the peers' signatures."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fla_verify
import pytest
from program import ROOT

# FlashInfer's prefill is right, and its decode forgets to decay. FlashQLA's backward crashes.
PEERS = {
    "flashinfer/__init__.py": "",
    "flashinfer/gdn_prefill.py": """
from fla_verify import ops

def chunk_gated_delta_rule(q, k, v, g, beta, output_final_state, cu_seqlens, max_seqlen):
    given = (x[None] for x in (q, k, v, g.log(), beta))
    o, state = ops.chunk_gated_delta_rule(*given, output_final_state=True, cu_seqlens=cu_seqlens)
    return o[0], state.mT
""",
    "flashinfer/gdn_decode.py": """
from fla_verify import ops

def gated_delta_rule_decode_pretranspose(q, k, v, state, A_log, a, dt_bias, b, output, backend):
    options = {"use_qk_l2norm_in_kernel": True, "state_v_first": True, "inplace_final_state": True}
    return ops.fused_recurrent_gated_delta_rule(q, k, v, beta=b.sigmoid(), initial_state=state, **options)
""",
    "flash_qla.py": "import os\ndef chunk_gated_delta_rule(**arguments):\n    os._exit(1)\n",
}


def test_each_side_is_verified_and_the_tables_say_so(tmp_path):
    pytest.importorskip("torch")
    for name, text in PEERS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/benchmarks.md"):
        shutil.copy(ROOT / name, tmp_path / name)
    path = os.pathsep.join([str(tmp_path), str(Path(fla_verify.__file__).parents[1])])

    def run(script, *words):
        command = [sys.executable, ROOT / "tools/bench" / script, "race.jsonl", *words]
        environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    rows = "^gdn-(layer|backward|in-place-16)$"
    finished = run("race.py", "--small", "--rows", rows, "--peers", "flashinfer,flashqla")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    records = {
        (r["row"], r["side"]): r for r in map(json.loads, (tmp_path / "race.jsonl").read_text().splitlines())
    }
    assert records["gdn-layer", "flashinfer"]["failure"] == ""
    assert records["gdn-in-place-16", "flashinfer"]["failure"].startswith("FAIL")
    assert "died" in records["gdn-backward", "flashqla"]["error"]

    def publish(failure):
        for (row, side), ms in {("gdn-layer", "ours"): 0.4, ("gdn-layer", "flashinfer"): 0.2}.items():
            records[row, side]["ms"] = ms
        records["gdn-backward", "ours"]["failure"] = failure
        (tmp_path / "race.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records.values()))
        return run("publish.py", "--root", tmp_path).stderr

    assert "gdn-backward has no verified time of ours" in publish("not judged")
    assert publish("") == ""
    page, readme = ((tmp_path / name).read_text() for name in ("docs/benchmarks.md", "README.md"))
    assert "| `gdn-layer` | B2 T40 H2 HV4 | 400 | FlashInfer † | 200 | 0.50\N{MULTIPLICATION SIGN} |" in page
    assert "| FlashInfer § |" in page
    assert "| FlashQLA | failed | |" in page
    assert "| Gated delta rule | 400 | 0.50\N{MULTIPLICATION SIGN} (FlashInfer) † | |" in readme
    assert "gdn-layer" in (tmp_path / "docs/race.svg").read_text()
