"""The same tensors get the same verdict in every format, each written by its own library."""

import argparse
import collections
import dataclasses
import io
import json
import os
import pickle
import random
import shutil
import zipfile

import fla_verify
import ml_dtypes
import numpy as np
import pytest
from program import RECORDED, report_of, run, shell

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

CASE = RECORDED / "fail/oja-chunk-steep-40.safetensors"  # dv and dgv fail; six results pass
OP = "gated_oja_rule"
RESULTS = ("o", "final_state", "dq", "dk", "dv", "dgv", "dbeta", "dinitial_state")
NAMES = {"q": "query", "initial_state": "h0", "do": "grad_out", "dfinal_state": "dht", "dq": "q.grad"}


@pytest.fixture(scope="module")
def tensors():
    return load_file(CASE)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return verdicts(report_of(tmp_path_factory.mktemp("expected"), "compare", CASE)["cases"][0])


def verdicts(case):
    return [(t["name"], t["status"], t["ratio"], t.get("first")) for t in case["tensors"]]


def bits(tensor):
    return tensor.view(torch.uint16).numpy() if tensor.dtype == torch.bfloat16 else tensor.numpy()


def each(tensors, change):
    return {name: change(tensor) for name, tensor in tensors.items()}


def head_first(tensors):
    return {name: t if "state" in name else t.transpose(1, 2) for name, t in tensors.items()}


def npz_of_bits(folder, tensors):
    np.savez(folder / "dump.npz", **each(tensors, bits), op=OP, scale=0.125, unused=None)


def npz_compressed_of_float32(folder, tensors):
    np.savez_compressed(folder / "dump.npz", **each(tensors, lambda t: t.float().numpy()))


def npz_of_float64(folder, tensors):
    np.savez(folder / "dump.npz", **each(tensors, lambda t: t.double().numpy()))


def safetensors_of_float32_that_names_its_operator(folder, tensors):
    save_file(each(tensors, torch.Tensor.float), folder / "dump.safetensors", {"op": OP})


def npy_of_a_dictionary(folder, tensors):
    arrays = each(tensors, lambda t: np.asfortranarray(t.float().numpy()))
    np.save(
        folder / "dump.npy", {**arrays, "scale": np.float32(0.125), "op": np.str_(OP), "cu_seqlens": None}
    )


def npz_of_dictionaries(folder, tensors):
    arrays = {
        n: a.view(ml_dtypes.bfloat16) if a.dtype == np.uint16 else a for n, a in each(tensors, bits).items()
    }
    np.savez(folder / "dump.npz", step=arrays, options={"scale": 0.125})


def plain_pickle(folder, tensors):
    arrays = {
        "gv": tensors["gv"].numpy(),
        "dgv": tensors["dgv"].transpose(1, 3).numpy().transpose(0, 3, 2, 1),
    }
    (folder / "dump.pkl").write_bytes(pickle.dumps(tensors | arrays, protocol=5))


def pickle_of_jax_arrays(folder, tensors):
    jnp = pytest.importorskip("jax.numpy")
    arrays = each(tensors, lambda t: jnp.asarray(t.float().numpy(), str(t.dtype).removeprefix("torch.")))
    (folder / "dump.pkl").write_bytes(pickle.dumps(arrays))


Output = collections.namedtuple("Output", "o final_state")


@dataclasses.dataclass
class Step:
    inputs: dict
    out: Output


def torch_file_of_a_dataclass_and_a_named_tuple(folder, tensors):
    rest = {name: tensor for name, tensor in tensors.items() if name not in Output._fields}
    torch.save(Step(rest, Output(tensors["o"], tensors["final_state"])), folder / "dump.pt")


def torch_file_of_protocol_4_beside_a_trainer(folder, tensors):
    layer = torch.nn.Module()
    layer.A_log = torch.nn.Parameter(torch.ones(1))  # a model's weights are no part of the call
    others = {"trainer": {"precision": "bf16-mixed"}, "args": argparse.Namespace(scale=9.0), "model": layer}
    others |= {"fp8": torch.ones(2, dtype=torch.float8_e4m3fn), "sparse": torch.eye(2).to_sparse()}
    torch.save(tensors | others, folder / "dump.ckpt", pickle_protocol=4)


def npz_without_a_batch_axis(folder, tensors):
    np.savez(
        folder / "dump.npz", **{name: bits(t if "state" in name else t[0]) for name, t in tensors.items()}
    )


def npy_files_of_ml_dtypes_in_fortran_order(folder, tensors):
    for name, array in each(tensors, bits).items():
        typed = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array.astype(">f4")
        np.save(folder / f"{name}.npy", np.asfortranarray(typed))
    (folder / "README.md").write_text("step 4120")
    (folder / "._q.npy").write_bytes(b"left by macOS")


def safetensors_head_first_under_other_names(folder, tensors):
    save_file(
        {NAMES.get(n, n): t.contiguous() for n, t in head_first(tensors).items()}, folder / "x.safetensors"
    )


def recorder_folder(folder, tensors):
    save_file({n: t for n, t in tensors.items() if n not in RESULTS}, folder / "inputs.safetensors")
    save_file({n: tensors[n] for n in RESULTS}, folder / "outputs.safetensors")
    described = {"q": {"shape": [1, 150, 1, 64], "dtype": "torch.bfloat16"}, "scale": 0.125}
    (folder / "metadata.jsonl").write_text(
        f'\ufeff{json.dumps(described)}\r\n\r\n# done\r\n {{"status": "ok"}} '
    )


def raw_files(folder, tensors):
    for name, tensor in tensors.items():
        bits(tensor).tofile(folder / f"{name}.bin")
    described = each(tensors, lambda t: {"dtype": str(t.dtype), "shape": list(t.shape)})
    (folder / "dump.json").write_text(json.dumps({"tensors": described}), encoding="utf-16")


def one_raw_file_and_a_typed_description(folder, tensors):
    lines = [
        "\ufeff// written by hand",
        "",
        '{ " op " : " gated_oja_rule ", /* the default */ "scale": "0.125 ",',
        '"tensors": [',
    ]
    with (folder / "all.dat").open("wb") as file:
        for name, t in tensors.items():
            entry = {
                "name": name,
                "file": "all.dat",
                "dtype": str(t.dtype),
                "shape": list(t.shape),
                "order": "F",
            }
            lines.append(f"\t{json.dumps({**entry, 'offset': file.tell()})} , ")
            file.write(bits(t).tobytes(order="F"))
    (folder / "dump.json").write_bytes("\r\n".join([*lines, "]}", "", ""]).encode())


def zip_of_npy_files(folder, tensors):
    with zipfile.ZipFile(folder / "dump.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, tensor in tensors.items():
            with archive.open(f"step/{name}.npy", "w") as member:
                np.save(member, bits(tensor))


def deflated_zip_of_safetensors(folder, tensors):
    """Its tensors are read in another order than they are stored in."""
    with zipfile.ZipFile(folder / "dump.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(CASE, "step.safetensors")


def pickles_that_take_turns(folder, tensors):
    arrays = list(each(tensors, bits).items())
    for part in range(2):
        (folder / f"part{part}.pkl").write_bytes(pickle.dumps(dict(arrays[part::2]), protocol=2))


@pytest.mark.parametrize(
    "write",
    [
        npz_of_bits,
        npz_compressed_of_float32,
        npz_of_float64,
        safetensors_of_float32_that_names_its_operator,
        npy_of_a_dictionary,
        npz_of_dictionaries,
        plain_pickle,
        pickle_of_jax_arrays,
        torch_file_of_a_dataclass_and_a_named_tuple,
        torch_file_of_protocol_4_beside_a_trainer,
        npz_without_a_batch_axis,
        npy_files_of_ml_dtypes_in_fortran_order,
        safetensors_head_first_under_other_names,
        recorder_folder,
        raw_files,
        one_raw_file_and_a_typed_description,
        zip_of_npy_files,
        deflated_zip_of_safetensors,
        pickles_that_take_turns,
    ],
)
def test_every_format_gives_the_same_verdict(write, tmp_path, tensors, expected):
    (tmp_path / "dump").mkdir()
    write(tmp_path / "dump", tensors)
    (case,) = report_of(tmp_path, "compare", tmp_path / "dump", "--op", OP)["cases"]
    assert verdicts(case) == expected


class Trap:
    """Unpickling this would run a command."""

    def __init__(self, function, argument):
        self.reduced = function, (argument,)

    def __reduce__(self):
        return self.reduced


def as_if_from_a_gpu(source, target):
    """A GPU's file differs only in the device that its storages name."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\x00\x00\x00cpu" in data
                data = data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:3")
            new.writestr(name, data)


def test_torch_files_give_the_same_verdict_and_run_nothing(tmp_path, tensors, expected):
    folder, marker = tmp_path / "dumps", tmp_path / "marker"
    (folder / "loose").mkdir(parents=True)
    for name, tensor in tensors.items():
        torch.save(tensor, folder / "loose" / f"{name}.pt")
    shutil.make_archive(folder / "archive", "zip", folder / "loose")
    torch.save(tensors, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(tensors, tmp_path / "plain.pt")
    as_if_from_a_gpu(tmp_path / "plain.pt", folder / "gpu.pt")
    torch.save(collections.defaultdict(list, head_first(tensors)), folder / "head-first.pth")

    fused = torch.cat([tensors["q"], tensors["k"]], dim=-1)
    views = {"q": fused[..., :64], "k": fused[..., 64:], "v": torch.nn.Parameter(tensors["v"])}
    nested = {
        "kwargs": {
            **tensors,
            **views,
            "gv": tensors["gv"].numpy(),
            "scale": np.float64(0.125),
            "cu_seqlens": [0, 150],
        },
        "config": argparse.Namespace(layers=3),
        "nothing": None,
        "traps": [Trap(os.system, f"touch {marker}"), Trap(eval, f"open({str(marker)!r}, 'w')")],
    }
    nested["itself"] = nested
    torch.save(nested, folder / "nested.pt")
    np.save(folder / "objects.npy", each(tensors, bits) | {"traps": nested["traps"]})
    (folder / "numpy.py").write_text(f"open({str(marker)!r}, 'w')")

    finished = run("compare", ".", "--op", OP, "--json", tmp_path / "report.json", cwd=folder)
    assert finished.returncode == 1, finished.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert [verdicts(case) for case in report["cases"]] == [expected] * 7
    assert not marker.exists()
    for guess in ("'config' is an object of argparse.Namespace", "head-first", "scale=0.125 is read from"):
        assert guess in finished.stdout


def test_positional_arguments_need_a_map(tmp_path, tensors):
    ones = torch.ones(1, dtype=torch.bfloat16).expand(tensors["o"].shape)  # the gradient of a sum
    torch.save({"args": tuple(tensors[n] for n in ("q", "k", "v")), "grad_out": ones}, tmp_path / "step.pt")
    arguments = (
        "run",
        tmp_path / "step.pt",
        "--op",
        OP,
        "--impl",
        "oracle",
        "-o",
        tmp_path / "out.safetensors",
    )
    assert run(*arguments, "--map", "q=args.0,k=args.1", "--map", "v=args.2").returncode == 0
    written = load_file(tmp_path / "out.safetensors")
    assert torch.equal(written["k"], tensors["k"])
    assert torch.equal(written["do"], ones)

    np.savez(tmp_path / "step.npz", *(bits(tensors[n]) for n in ("q", "k", "v")))
    finished = run("diagnose", tmp_path / "step.npz", "--op", OP)
    assert finished.returncode == 2
    assert "'arr_0', 'arr_1', 'arr_2'" in finished.stderr
    assert "--map q=NAME,k=NAME,v=NAME" in finished.stderr


def test_a_torch_file_that_cannot_be_read_says_why(tmp_path, tensors, monkeypatch):
    torch.save(tensors, tmp_path / "step.pt", _use_new_zipfile_serialization=False)
    os.truncate(tmp_path / "step.pt", (tmp_path / "step.pt").stat().st_size - 1)
    finished = run("inspect", tmp_path / "step.pt")
    assert (finished.returncode, "past its stored data" in finished.stderr) == (2, True)
    monkeypatch.setenv("FLA_VERIFY_PYTHON", str(tmp_path / "no-python"))
    finished = run("inspect", tmp_path / "step.pt")
    assert (finished.returncode, "FLA_VERIFY_PYTHON" in finished.stderr) == (2, True)
    np.savez(tmp_path / "step.npz", q=np.ones(3), cu_seqlens=None)
    assert run("inspect", tmp_path / "step.npz").returncode == 0  # None needs no Python


def test_a_pickle_needs_no_room_on_disk(tmp_path, tensors, expected, monkeypatch):
    torch.save(tensors, tmp_path / "step.pt")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    (case,) = report_of(tmp_path, "compare", tmp_path / "step.pt", "--op", OP)["cases"]
    assert verdicts(case) == expected


def test_a_large_pickle_in_an_archive_is_read_whole_or_refused(tmp_path):
    np.savez(tmp_path / "step.npz", step={"padding": np.zeros(20 << 20, "u1"), "last": np.full(3, 0.625)})
    assert "0.625" in run("inspect", tmp_path / "step.npz").stdout
    whole = bytearray((tmp_path / "step.npz").read_bytes())
    whole[18 << 20] = 1
    (tmp_path / "step.npz").write_bytes(whole)
    finished = run("inspect", tmp_path / "step.npz")
    assert (finished.returncode, "CRC error" in finished.stderr) == (2, True)


def test_a_python_without_numpy_is_named_with_its_error(tmp_path, monkeypatch):
    (tmp_path / "step.pkl").write_bytes(pickle.dumps({"q": np.ones(2)}))
    (tmp_path / "numpy.py").write_text("raise ImportError('no NumPy here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    finished = run("inspect", tmp_path / "step.pkl")
    assert (finished.returncode, "ImportError: no NumPy here" in finished.stderr) == (2, True)


def test_diagnose_finds_a_norm_that_the_dump_leaves_out(tmp_path):
    q, k, v = torch.randn(3, 1, 100, 2, 32, generator=torch.Generator().manual_seed(0))
    o, _ = fla_verify.oracle("delta_rule", q, k, v, use_q_l2norm=True, use_k_l2norm=True)
    dump = {"op": "delta_rule", "q": q, "k": k, "v": v, "o": o.float()}

    def diagnose(**more):
        torch.save(dump | more, tmp_path / "step.pt")
        report = report_of(tmp_path, "diagnose", tmp_path / "step.pt")
        return report["diagnosis"], report["verdict"], report["cases"][0]

    diagnosis, verdict, case = diagnose()
    assert (diagnosis, verdict) == ("undetermined", "inconclusive")
    assert "the kernel normalised q and k" in case["message"]
    assert shell(case["replay"], shell=True).returncode == 0
    assert diagnose(use_qk_l2norm_in_kernel=False)[:2] == ("kernel", "fail")
    dump["o"][:, 70:, 1] = torch.nan
    diagnosis, _, case = diagnose()
    assert (diagnosis, case["tensors"][0]["first"]["token"]) == ("kernel", 70)


def test_run_and_diagnose_take_a_functions_names_and_declarations(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "import numpy as np\n"
        "def f(q, k, v, decay):\n"
        "    return (q * k).sum(-1, keepdims=True) * v / np.sqrt(np.float32(q.shape[-1]))\n"
    )
    line = "simple_gla T=1 H=1 HV=1 K=4 V=4 dtype=fp32 without=initial_state"
    run("export", "-o", tmp_path, "--forward-only", "--case", line)
    words = ["simple_gla-000.safetensors", "--impl", "kernel.py:f", "--names", "decay=g"]
    for command in (["run", "-o", "out"], ["diagnose"]):
        assert run(*command, *words, cwd=tmp_path).returncode == 3
        assert run(*command, *words, "--declare", "omit=final_state", cwd=tmp_path).returncode == 0
    assert run("compare", "out", "--map", "final_state=", cwd=tmp_path).returncode == 0


def test_claims_of_more_data_than_there_is_are_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    )
    (tmp_path / "q.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "q.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("q.npy", header.getvalue())
        archive.getinfo("q.npy").file_size += 4 * 10**12
    (tmp_path / "q.bin").write_bytes(b"1234")
    (tmp_path / "q.json").write_text('{"dtype": "fp32", "shape": [1000000, 1000000]}')
    (tmp_path / "outside.json").write_text('{"q": {"file": "../q.bin", "dtype": "fp32", "shape": [1]}}')
    for name, says in {
        "q.npy": "0 are stored",
        "q.npz": "claims",
        "q.json": "4 are stored",
        "outside.json": "only files in",
    }.items():
        finished = run("inspect", tmp_path / name)
        assert (finished.returncode, says in finished.stderr) == (2, True), finished.stderr


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_right(save, tmp_path):
    path = tmp_path / "dump.npz"
    save(path, q=np.linspace(1, 2, 8))
    whole, seeded = path.read_bytes(), random.Random(7)
    right = run("inspect", path).stdout.splitlines()[2].partition("float64")[2]  # the name may be damaged
    for _ in range(60):
        at = seeded.randrange(len(whole))
        path.write_bytes(whole[:at] + seeded.choice([b"", bytes([whole[at] ^ 0x40]) + whole[at + 1 :]]))
        finished = run("inspect", path)
        assert finished.returncode in (0, 2), at
        assert finished.returncode == 2 or "float64" not in finished.stdout or right in finished.stdout, at
