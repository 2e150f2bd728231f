"""torch.distributed's exchanges, for ranks that are being judged.

NCCL refuses several ranks on one GPU, and gloo takes few exchanges of CUDA tensors. So each goes through
copies on the host. Its results arrive only when it is waited for, which shows a forgotten wait every time.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributed
from torch.utils._pytree import tree_leaves, tree_map_only

# ProcessGroup's methods. Those that have two names changed them between releases of PyTorch.
_FLAT = (  # gloo refuses the stacked shapes that NCCL takes for these
    "_allgather_base",
    "all_gather_single",
    "_reduce_scatter_base",
    "reduce_scatter_single",
)
_RECEIVES = ("recv", "recv_anysource")
_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce", "send")
_WITH_OUTPUTS = (
    "allgather",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "gather",
    "reduce_scatter",
    "scatter",
)


@dataclass
class Traffic:
    sent_bytes: int = 0


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class _Pending:
    """Stands for a Work."""

    def __init__(self, work: Any, copies: list[tuple[Tensor, Tensor]]) -> None:
        self._work, self._copies, self._arrived = work, copies, False

    def wait(self, *timeout: Any, **named: Any) -> bool:
        if not self._arrived:  # gloo's sends and receives can be waited for only once
            self._work.wait(*timeout, **named)
            for target, result in self._copies:
                target.data.copy_(result.view(target.shape))
            self._arrived = True
        return True

    def is_completed(self) -> bool:
        return self._arrived or (self._work.is_completed() and self.wait())

    def get_future(self) -> Any:
        raise NotImplementedError("the verifier's ranks have Work.wait, but no Work.get_future")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _through_host(name: str, traffic: Traffic) -> Any:
    method = getattr(distributed.ProcessGroup, name)

    def on_host(x: Tensor) -> Tensor:
        copy = x.detach().to("cpu", copy=True).contiguous()
        return copy.view(-1) if name in _FLAT else copy

    def exchange(group: Any, *arguments: Any, **named: Any) -> _Pending:
        staged = tree_map_only(Tensor, on_host, arguments)
        sent = [] if name in _RECEIVES else _tensors_in(staged[0 if name in _IN_PLACE else 1])
        traffic.sent_bytes += sum(x.nbytes for x in sent)
        written = zip(_tensors_in(arguments[0]), _tensors_in(staged[0]), strict=True)
        return _Pending(method(group, *staged, **named), [] if name == "send" else list(written))

    return exchange


def route_through_host() -> Traffic:
    """Changes every process group of this process, for good."""
    traffic = Traffic()
    for name in (*_FLAT, *_RECEIVES, *_IN_PLACE, *_WITH_OUTPUTS):
        if hasattr(distributed.ProcessGroup, name):
            setattr(distributed.ProcessGroup, name, _through_host(name, traffic))
    return traffic
