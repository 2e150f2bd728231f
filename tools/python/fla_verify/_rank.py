"""One rank of a context-parallel function that is being judged: it calls the function on its own tokens."""

import pickle
import resource
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from . import _collectives, _partition, _ranks
from ._autotune import Autotuning
from ._compile_time import excuse_compile_time
from ._errors import Excluded, Unimplemented, Unsupported, WrongResult, summarize
from ._frameworks import Arrays, Pullback
from ._kernel import Form
from ._torch import Torch

# What a function's parameter of each name is given.
ROLES = {
    "cp_context": "cp_context",
    **dict.fromkeys(("group", "cp_group", "process_group"), "group"),
    **dict.fromkeys(("rank", "cp_rank"), "rank"),
    **dict.fromkeys(("world_size", "cp_size"), "world_size"),
}


class Setup(NamedTuple):
    find: Callable[[], tuple[list[Form], str]]  # gives the same forms in every process
    device: str
    gpu: int


class Forward(NamedTuple):
    form: int
    arguments: Arrays  # by parameter
    differentiated: list[str]
    roles: dict[str, str]  # by parameter: one of ROLES, or the rank's own "offsets"
    offsets: Tensor | None  # of all ranks' tokens
    layout: str
    width: int | None  # of a convolution
    autotune: str


class Answer(NamedTuple):
    results: Any  # as the function returned them; from a backward, the gradients by parameter
    sent_bytes: int  # since the forward began
    configurations: tuple[list[str], list[str]]  # the autotuners' that it took, and their others


def _on_host(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), tree)


def _bits(x: Tensor) -> Tensor:
    return x.detach().cpu().reshape(-1).view(torch.uint8)


class _Rank:
    def __init__(self, setup: Setup, rank: int, ranks: int, store: str) -> None:
        self._framework, self._device = Torch(setup.device, setup.gpu), setup.device
        patience = timedelta(days=1)  # the verifier decides what is a hang
        shared = distributed.FileStore(store, ranks)  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=shared, rank=rank, world_size=ranks, timeout=patience)
        self._traffic = _collectives.route_through_host()
        self._forms, _ = setup.find()
        self._autotuning = Autotuning()
        self._inputs: dict[str, tuple[Tensor, Tensor]] = {}  # as they came, and as the function has them
        self._pull_back: Pullback | None = None

    def _by_role(self, request: Forward) -> Arrays:
        group = distributed.group.WORLD
        given = {"group": group, "rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
        if "cp_context" in request.roles.values():
            assert request.offsets is not None
            build = sys.modules.get("fla.ops.cp", _partition).build_cp_context  # FLA's functions need its own
            context = build(request.offsets.to(self._device), group, request.width, layout=request.layout)
            given |= {"cp_context": context, "offsets": context.cu_seqlens}
        return {parameter: given[role] for parameter, role in request.roles.items()}

    def _forward(self, request: Forward) -> Any:
        self._traffic.sent_bytes, self._pull_back = 0, None
        self._autotuning.choose(request.autotune)
        tensors = {name: x for name, x in request.arguments.items() if isinstance(x, Tensor)}
        own = {name: x.to(self._device, copy=True) for name, x in tensors.items()}
        self._inputs = {name: (tensors[name], x) for name, x in own.items()}
        arguments, returned = request.arguments | own | self._by_role(request), None

        def call(leaves: Arrays) -> Arrays:
            nonlocal returned
            returned = self._forms[request.form].function(**arguments | leaves)
            return {str(n): x for n, x in enumerate(tree_leaves(returned)) if isinstance(x, Tensor)}

        if request.differentiated:
            _, self._pull_back = self._framework.differentiate(
                call, {n: own[n] for n in request.differentiated}
            )
        else:
            call({})
        leaves, structure = tree_flatten(returned)
        return tree_unflatten([x if isinstance(x, Tensor) else None for x in leaves], structure)

    def _backward(self, cotangents: Arrays) -> Arrays:
        """The cotangents go by the results' places among the leaves of what the function returned."""
        pull_back, self._pull_back = self._pull_back, None
        assert pull_back is not None
        return pull_back({place: x.to(self._device) for place, x in cotangents.items()})

    def answer(self, request: Forward | Arrays) -> Answer:
        with self._framework.verifying():
            results = self._forward(request) if isinstance(request, Forward) else self._backward(request)
        for name, (given, own) in self._inputs.items():
            if not torch.equal(_bits(given), _bits(own)):
                raise WrongResult(f"it changed its input {name}")
        configurations = self._autotuning.taken(), self._autotuning.others()
        return Answer(_on_host(results), self._traffic.sent_bytes, configurations)


def _for_the_verifier(error: BaseException, rank: int) -> Exception:
    if isinstance(error, Unsupported):
        return next(k for k in (Excluded, Unimplemented, Unsupported) if isinstance(error, k))(str(error))
    if isinstance(error, NotImplementedError):
        return Unimplemented(summarize(error))
    return WrongResult(f"rank {rank}: {summarize(error)}")


def _serve(connection: Connection, rank: int, ranks: int, store: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking repeats a crash many times
    sending, own = threading.Lock(), None

    def send(message: bytes) -> None:
        with sending:
            connection.send_bytes(message)

    threading.Thread(target=excuse_compile_time, args=[lambda: send(_ranks.BUSY)], daemon=True).start()
    while True:
        message = connection.recv_bytes()
        try:
            request = pickle.loads(message)
            own, answer = (own, own.answer(request)) if own else (_Rank(request, rank, ranks, store), None)
            reply = pickle.dumps(answer)
        except (Exception, SystemExit) as error:
            reply = pickle.dumps(_for_the_verifier(error, rank))
        send(reply)


def main() -> None:
    with Torch(
        "cpu", None
    ).verifying():  # imports as much again as torch itself does, here and not in each rank
        pass
    _ranks.launch(_serve)
