"""A context-parallel function as a kernel: a call is shared out over ranks, and judged as a whole.

The suite, the laws, shrinking and the reports see an ordinary Python function. docs/context-parallel.md has
what the function is given.
"""

import contextlib
import importlib
import inspect
import math
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import _core
from ._autotune import Autotuning
from ._declared import Declared
from ._errors import Crashed, Excluded, InputError, TimedOut, Unavailable, Unimplemented, WrongResult
from ._frameworks import Arrays
from ._kernel import Adapter, Attempt, Form
from ._partition import places_of
from ._rank import ROLES, Answer, Forward, Setup
from ._ranks import Ranks
from ._results import name_outputs
from ._shards import Axes, Shards

Find = Callable[[], tuple[list[Form], str]]

# A callable's time limit is a worker's: so many seconds, and one more for so many elements.
_LEAST_SECONDS, _ELEMENTS_PER_SECOND = 30, 4e4


class _Sharing(NamedTuple):
    """How one form's function is told of the ranks."""

    form: int
    roles: dict[str, str]  # by parameter
    offsets: str  # its parameter for them, if it has one
    always_packed: bool


def _require_plain(name: str, op: _core.Operator, declared: Declared) -> None:
    unfit = {
        "a framework other than PyTorch": declared.framework not in (None, "torch"),
        "a backward function": callable(declared.backward),
        "in_place": declared.in_place,
        "squeeze": declared.squeeze,
        f"{op.name}, which has no time axis": not any("T" in spec.axes for spec in op.inputs),
    }
    if reason := next((reason for reason, holds in unfit.items() if holds), None):
        raise InputError(
            f"{name} is declared with ranks, and with {reason}.",
            "ranks run a PyTorch function of tokens, which returns its results and has autograd.",
            "wrap it in such a function, or leave ranks out.",
        )


def _as_one_function(name: str, number: int, form: Form) -> tuple[Form, _Sharing]:
    """The form as the verifier binds it: without the parameters that are about ranks, and with the limits."""
    op, declared = _core.find_operator(form.op), form.declared
    _require_plain(name, op, declared)
    parameters = dict(inspect.signature(getattr(form.function, "forward", form.function)).parameters)
    meanings = {theirs: declared.names.get(theirs, theirs) or "" for theirs in (*parameters, *declared.names)}
    roles = {
        theirs: ROLES[m] for theirs, m in meanings.items() if m in ROLES and theirs not in declared.values
    }
    has_context = "cp_context" in roles.values()

    spellings = [name for spec in op.inputs if spec.is_offsets for name in (spec.name, *spec.aliases)]
    offsets = next((theirs for theirs, meaning in meanings.items() if meaning in spellings), "")
    required = offsets in parameters and parameters[offsets].default is inspect.Parameter.empty
    listed = [p for p in parameters.values() if p.name not in roles]
    if has_context and spellings and not offsets:
        listed.append(inspect.Parameter(spellings[0], inspect.Parameter.KEYWORD_ONLY, default=None))

    def unused() -> None:
        raise AssertionError("only the ranks call the function")

    vars(unused)["__signature__"] = inspect.Signature(sorted(listed, key=lambda p: p.kind))

    # The ranks get dense copies. In FLA's contract, a function with a context takes and gives no states.
    states = [o for o in op.outputs if o.resumes and has_context]
    absent = [spec.name for spec in op.inputs if spec.is_slots] + [o.resumes for o in states]
    limits = ["layout=dense", f"without={','.join(['serving', *absent, *['padding'] * bool(spellings)])}"]
    if not (has_context or offsets):
        parts = (declared.ranks or 1) * len(places_of(0, 1, declared.cp_layout or ""))
        limits += [f"T%{parts}=0", *(f"without={name}" for name in spellings[:1])]
    names = {theirs: ours for theirs, ours in declared.names.items() if theirs not in roles}
    omit = (*declared.omit, *(o.name for o in states))
    bound = replace(declared, names=names, omit=omit, framework="torch", preset=None)
    bound = bound.updated({"limits": limits})
    return replace(form, function=unused, declared=bound), _Sharing(
        number, roles, offsets, has_context or required
    )


class _RelayedAutotuning(Autotuning):
    """Passes the verifier's choice to the ranks, and lists what they took."""

    def __init__(self) -> None:
        super().__init__()
        self.asked = ""

    def choose(self, choice: str) -> None:
        super().choose(choice)
        self.asked = choice

    def add(self, taken: list[str], others: list[str]) -> None:
        self._taken |= dict.fromkeys(taken)
        self._offered |= dict.fromkeys(others)


class OnRanks(Adapter):
    """`find` gives the forms in each rank. Without a `time_limit`, hangs are the verifier's to see."""

    def __init__(
        self,
        name: str,
        found: tuple[list[Form], str],
        find: Find,
        dumps: Callable[[Any], bytes],
        index: int | None = None,
    ) -> None:
        forms, versions = found
        bound = [_as_one_function(name, number, form) for number, form in enumerate(forms)]
        self.count, self.layout = forms[0].declared.ranks or 1, forms[0].declared.cp_layout or "contiguous"
        described = f"{self.count} rank{'s' * (self.count > 1)} over gloo, {self.layout}"
        super().__init__(
            name, [form for form, _ in bound], index, ", ".join(filter(None, [described, versions]))
        )
        self._sharings = {(_core.find_operator(f.op).name, f.variant): sharing for f, sharing in bound}
        self.processes = self.count + 1
        self.time_limit: Callable[[int], float | None] = lambda elements: None
        device = "cuda" if self.framework.on_gpu else "cpu"
        self.ranks = Ranks(self.count, dumps(Setup(find, device, self.framework.index)))
        try:
            self.ranks.start()
        except BaseException as error:
            self.ranks.close()
            if isinstance(error, WrongResult | Crashed | TimedOut):
                raise Unavailable(f"the ranks could not load {name}: {error}") from None
            raise

    def autotuning(self) -> Autotuning:
        self.tuning = _RelayedAutotuning()
        return self.tuning

    def plan(self, request: _core.Request) -> Attempt:
        key = request.op.name, request.variant
        return _AttemptOnRanks(
            self, self._sharings[key], *self._forms[key], self.framework, self._habits, request
        )


class _AttemptOnRanks(Attempt):
    def __init__(self, adapter: OnRanks, sharing: _Sharing, *rest: Any) -> None:
        super().__init__(*rest)
        self._adapter, self._sharing, self._sizes = adapter, sharing, rest[-1].sizes
        self._offsets = next((spec.name for spec in self._op.inputs if spec.is_offsets), "")
        if not self._has_tokens:
            raise Excluded("there are no tokens to share out")
        if self._binding.buffer_of or not all({"T", "N"} & {*self._axes(name)} for name in self._outputs):
            raise Excluded(
                "ranks must return their outputs, and each must have an axis of tokens or sequences"
            )
        self._seconds = adapter.time_limit(sum(math.prod(view.shape) for view in self._views.values()))
        self._places: list[dict[str, str]] = []  # of each rank's outputs, among what it returned
        self._sent: list[int] = []  # by each rank in the last call

    def _axes(self, name: str) -> Axes:
        return (self._views.get(name) or next(spec for spec in self._op.inputs if spec.name == name)).axes

    def _cut(self, repeats: int) -> Shards:
        batch, tokens, given = self._sizes.get("B", 1), self._sizes["T"], self._inputs.get(self._offsets)
        parts = self._adapter.count * len(places_of(0, 1, self._adapter.layout))
        offsets = None if given is None else given.tolist()
        if offsets is None and (self._sharing.always_packed or tokens % parts):
            offsets = list(range(0, batch * tokens + 1, tokens))
        if offsets is not None and offsets[-1] != batch * tokens:
            raise Excluded("ranks take no tokens past the last offset")
        if offsets is not None and not (self._sharing.always_packed or self._sharing.offsets):
            raise Excluded(f"it takes no offsets, so T must be a multiple of {parts}")
        return Shards(batch, tokens, offsets, self._adapter.count, self._adapter.layout, repeats)

    def _ask(self, requests: list[Any]) -> list[Any]:
        answers: list[Answer] = self._adapter.ranks.ask(requests, self._seconds)
        for answer in answers:
            self._adapter.tuning.add(*answer.configurations)
        self._sent = [answer.sent_bytes for answer in answers]
        return [answer.results for answer in answers]

    def _request(self, shards: Shards, inputs: Arrays, rank: int) -> Forward:
        sharing, given = self._sharing, inputs.get(self._offsets)
        own = {n: shards.input(x, self._axes(n), rank) for n, x in inputs.items() if x is not None}
        arguments, roles, offsets = self._arguments(own), sharing.roles, None
        for flag in (o.when for o in self._op.outputs if o.resumes and "cp_context" in roles.values()):
            arguments |= dict.fromkeys(
                arguments.keys() & {self._binding.parameter_of.get(flag) or flag}, False
            )
        if shards.offsets:
            offsets = torch.tensor(
                shards.offsets, dtype=torch.int64 if given is None else given.dtype, device="cpu"
            )
            arguments = {p: x for p, x in arguments.items() if self._bound.tensors.get(p) != self._offsets}
            if sharing.offsets and "cp_context" in roles.values():
                roles = roles | {sharing.offsets: "offsets"}
            elif sharing.offsets:
                arguments[sharing.offsets] = offsets
        wanted = [
            p for p, name in self._bound.tensors.items() if self._backward and f"d{name}" in self._gradients
        ]
        layout, width, choice = self._adapter.layout, self._sizes.get("W"), self._adapter.tuning.asked
        return Forward(sharing.form, arguments, wanted, roles, offsets, layout, width, choice)

    def _forward_on_ranks(self, shards: Shards) -> list[Arrays]:
        """Each rank's outputs, by name."""
        inputs = {name: x if x is None else x.cpu() for name, x in self._inputs.items()}
        returned = self._ask([self._request(shards, inputs, rank) for rank in range(self._adapter.count)])
        binding, outputs, self._places = self._binding, [], []
        for rank, results in enumerate(returned):
            named, unused = name_outputs(
                self._op, binding.outputs, self._outputs, results, binding.result_names
            )
            named = {name: x for name, x in named.items() if name not in self.omitted}
            for name, x in named.items():
                wanted = shards.shape(self._views[name].shape, self._axes(name))
                if (shape := list(getattr(x, "shape", ()))) != wanted:
                    raise WrongResult(f"rank {rank}: {name} has shape {shape}, but its inputs give {wanted}")
            places = {id(x): str(place) for place, x in enumerate(tree_leaves(results))}
            self._places.append({name: places[id(x)] for name, x in named.items()})
            self.unused = self.unused or unused
            outputs.append(named)
        return outputs

    def _backward_on_ranks(self, shards: Shards) -> list[Arrays]:
        """Every rank goes back through every output, as it would in training."""
        whole = {name: torch.zeros(self._views[name].shape, device="cpu") for name in self._outputs}
        whole |= {name: x.cpu() for name, x in self._cotangents.items()}
        return self._ask(
            [
                {
                    place: shards.cotangent(whole[name], self._axes(name), rank)
                    for name, place in places.items()
                }
                for rank, places in enumerate(self._places)
            ]
        )

    def _require_constant_traffic(self) -> None:
        """Repeats the last call with every token twice, so that the same sequences cross the same ranks."""
        sent, doubled = self._sent, self._cut(2)
        self._forward_on_ranks(doubled)
        if self._backward:
            self._backward_on_ranks(doubled)
        for rank, (once, twice) in enumerate(zip(sent, self._sent, strict=True)):
            if twice > once:
                raise WrongResult(
                    f"it declares constant_traffic, but rank {rank} sent {once:,} bytes, "
                    f"and {twice:,} for twice the tokens"
                )
        if doubled.crossed and self._adapter.count > 1 and not any(sent):
            raise Unimplemented(
                "constant_traffic cannot be judged: it sent nothing by torch.distributed's calls"
            )

    def compute_outputs(self) -> Arrays:
        shards, outputs = self._cut(1), {}
        named = self._forward_on_ranks(shards)
        for name in (name for name in self._outputs if any(name in own for own in named)):
            for rank, own in enumerate(named):
                if name not in own and shards.must_give(self._axes(name), rank):
                    raise WrongResult(f"rank {rank} did not return {name}")
            parts: list[Any] = [own.get(name) for own in named]
            outputs[name] = shards.output(parts, self._axes(name))
        if self.form.declared.constant_traffic and not self._backward:
            self._require_constant_traffic()
        return outputs

    def compute_gradients(self) -> Arrays:
        shards, gradients = self._cut(1), {}
        by_rank = self._backward_on_ranks(shards)
        for parameter, name in self._bound.tensors.items():
            parts = [own.get(parameter) for own in by_rank]
            if given := [x for x in parts if x is not None]:
                filled: list[Tensor] = [torch.zeros_like(given[0]) if x is None else x for x in parts]
                gradients[f"d{name}"] = shards.gradient(filled, self._axes(name))
        if self.form.declared.constant_traffic:
            self._require_constant_traffic()
        return gradients


def named_on_ranks(name: str, found: tuple[list[Form], str], find: Find, index: int, timed: bool) -> Adapter:
    """In a worker. Each rank imports the function by its name, and ends with the worker."""
    if timed:
        raise InputError(
            f"{name} cannot be timed on ranks.",
            "they share one device, and exchange through the host.",
            "leave ranks out, or use check.",
        )
    return OnRanks(name, found, find, pickle.dumps, index)


@contextlib.contextmanager
def callable_on_ranks(name: str, form: Form, timeout: object) -> Iterator[Adapter]:
    """In the caller's process. The ranks get a copy of the callable, with the variables that it refers to."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InputError(f"timeout is {timeout!r}.", "it is a number of seconds.", "pass one such as 60.")
    backend = sys.modules.keys() & {f"{__package__}.backend"}  # it decides what FLA's functions run

    def find() -> tuple[list[Form], str]:
        for module in backend:
            importlib.import_module(module)
        return [form], ""

    def dumps(setup: Setup) -> bytes:
        cloudpickle = importlib.import_module("cloudpickle")
        try:
            return bytes(cloudpickle.dumps(setup))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"{name} cannot be sent to the ranks.",
                f"it refers to something that has no copy: {error}.",
                'make that inside the function, or pass its name, as "module:function".',
            ) from None

    adapter = OnRanks(name, find(), find, dumps)
    seconds: Any = timeout
    adapter.time_limit = lambda elements: seconds or _LEAST_SECONDS + elements / _ELEMENTS_PER_SECOND
    with contextlib.closing(adapter.ranks):
        yield adapter
