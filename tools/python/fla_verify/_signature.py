"""Which of a function's parameters takes each of an operator's tensors and options. It never guesses."""

import inspect
import re
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from . import _core
from ._declared import Declared, arguments_of, outputs_of, require_choice
from ._errors import InputError

Spec = _core.Input | _core.Option

RAW_GATE_FLAG = "use_gate_in_kernel"  # flash-linear-attention's way of saying that A_log is given

# Parameters of flash-linear-attention and its followers that are none of any operator's tensors.
_NO_TENSORS = (
    "chunk_indices",
    "chunk_offsets",
    "cp_context",
    "cu_seqlens_cpu",
    "dot_precision",
    "g_gamma",
    "head_first",
    "max_num_seqs",
    "method",
    "stream",
    "transpose_state_layout",
)
_PLAIN_TYPES = {"None", "NoneType", "Optional", "Union", "class", "typing", "bool", "float", "int", "str"}


def _required(op: _core.Operator) -> set[str]:
    return {spec.name for spec in op.inputs if spec.required}


def is_familiar(name: str, beside: _core.Operator | None = None) -> bool:
    """Whether the name has a known meaning, for some operator or for none.

    `beside` counts only the operators that share a required input with it: to a delta rule, a convolution's
    `bias` is a stranger.
    """
    related = [op for op in _core.operators() if beside is None or _required(op) & _required(beside)]
    specs: list[Any] = [spec for op in related for spec in (*arguments_of(op), *outputs_of(op))]
    return name in (RAW_GATE_FLAG, *_NO_TENSORS) or any(name in (s.name, *s.aliases) for s in specs)


def _may_be_a_tensor(parameter: Parameter) -> bool:
    annotated_plain = set(re.findall(r"\w+", str(parameter.annotation))) <= _PLAIN_TYPES
    return parameter.default is None and not annotated_plain


def _resembles(theirs: str, spec: Spec) -> bool:
    """As `softmax_scale` does `scale`, or `recurrent_state` does `state`, an alias."""
    return any(f"_{theirs}".endswith(f"_{name}") for name in (spec.name, *spec.aliases))


def _likely_pairs(theirs: Sequence[str], lacking: Sequence[_core.Input]) -> dict[str, str]:
    """For the example in a message: by name where one resembles, else in order, the usual tensors first."""
    pairs: dict[str, str] = {}
    for name in theirs:
        if alike := [s.name for s in lacking if _resembles(name, s) and s.name not in pairs.values()]:
            pairs[name] = alike[0]
    rest = [s.name for s in sorted(lacking, key=lambda s: s.rare) if s.name not in pairs.values()]
    return pairs | dict(zip((name for name in theirs if name not in pairs), rest, strict=False))


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _how_to_map(pairs: dict[str, str]) -> str:
    flag = ",".join(f"{a}={b}" for a, b in pairs.items())
    return f"say what each is, as in --names {flag} or declare(names={pairs})"


class Signature:
    """Raises InputError if the function cannot be called as the operator, or could be in several ways."""

    def __init__(
        self, op: _core.Operator, function: Callable[..., Any], label: str, declared: Declared
    ) -> None:
        self._op, self._function, self._label, self._declared = op, function, label, declared
        try:  # a Module's parameters are its forward's
            listed = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (TypeError, ValueError) as error:
            raise self._error(f"its signature cannot be read: {error}.", self._how_to_wrap()) from None
        self.has_kwargs = any(p.kind is Parameter.VAR_KEYWORD for p in listed)
        self.parameters = {
            p.name: p for p in listed if p.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        }

        spellings = {spec.name: (spec.name, *spec.aliases) for spec in arguments_of(op)}
        if any(spec.is_gate_rate for spec in op.inputs):
            spellings[RAW_GATE_FLAG] = (RAW_GATE_FLAG,)
        self._mapped = self._mapped_parameters({name for names in spellings.values() for name in names})
        # Empty for what has no parameter.
        self.parameter_of = {name: self._find(names) for name, names in spellings.items()}
        self.buffer_of = {output.name: found for output in outputs_of(op) if (found := self._buffer(output))}
        self._require_no_renamed_number()
        self._require_callable()

    def _error(self, cause: str, fix: str) -> InputError:
        return InputError(f"{self._label} cannot be called as {self._op.name}.", cause, fix)

    def _how_to_wrap(self) -> str:
        names = [spec.name for spec in self._op.inputs] + [spec.name for spec in self._op.options]
        return f"wrap it in a function whose parameters are among {', '.join(names)}."

    def _mapped_parameters(self, arguments: set[str]) -> dict[str, str | None]:
        """The declared names, less those of results. A parameter that gets a constant is none of ours."""
        outputs = {name for output in outputs_of(self._op) for name in (output.name, *output.aliases)}
        mapped = {}
        for theirs, ours in self._declared.names.items():
            if ours in self.parameters and theirs in arguments and theirs not in self.parameters:
                raise self._error(
                    f"the names {theirs}={ours} are the wrong way round.",
                    f"put the function's name first, as in --names {ours}={theirs}.",
                )
            if ours is not None and ours not in arguments:
                require_choice(f"the name for {theirs}", ours, sorted(arguments | outputs))
                continue
            if ours is not None and theirs not in self.parameters and not self.has_kwargs:
                raise self._error(
                    f"'{theirs}' is said to be {ours}, but is none of its parameters.",
                    _core.suggest(theirs, list(self.parameters)),
                )
            mapped[theirs] = ours
        for theirs in () if self.has_kwargs else self._declared.values:
            require_choice("a key of values", theirs, list(self.parameters))
        return mapped | dict.fromkeys(self._declared.values)

    def _find(self, spellings: Sequence[str]) -> str:
        """A declared name comes first, then the operator's own, then an alias."""
        own = [name for name in spellings if name in self.parameters and name not in self._mapped]
        found = [theirs for theirs, ours in self._mapped.items() if ours in spellings]
        found = found or ([spellings[0]] if spellings[0] in own else own)
        if len(found) > 1:
            raise self._error(
                f"its parameters {_listed(found)} could each be {spellings[0]}.",
                _how_to_map(dict.fromkeys(found, "none") | {found[0]: spellings[0]}) + ".",
            )
        return found[0] if found else ""

    def _buffer(self, output: _core.Output) -> str:
        """The parameter into which it writes the output. An optional one for a usual output must be named."""
        spellings = (output.name, *output.aliases)
        for p in self.parameters.values():
            if p.name in self.parameter_of.values() or p.name in self._mapped:
                continue
            evident = p.default is Parameter.empty or (p.default is None and output.serving)
            if self._declared.names.get(p.name, p.name if evident else "") in spellings:
                return p.name
        return ""

    def _unbound(self) -> list[Parameter]:
        bound = {*self.parameter_of.values(), *self.buffer_of.values(), *self._declared.values}
        return [p for p in self.parameters.values() if p.name not in bound]

    def _lacking(self) -> list[_core.Input]:
        return [spec for spec in self._op.inputs if not self.parameter_of[spec.name]]

    def _require_no_renamed_number(self) -> None:
        lacking = [o for o in self._op.options if o.kind == "real" and not self.parameter_of[o.name]]
        for parameter in self._unbound():
            if parameter.name in self._mapped or isinstance(parameter.default, bool):
                continue
            for option in lacking:
                if _resembles(parameter.name, option):
                    raise self._error(
                        f"it has no parameter for {option.name}, and {parameter.name} may be that. "
                        "Whatever it does with it would never be judged.",
                        f"{_how_to_map({parameter.name: option.name})}. To leave it at its default, "
                        f"pass --names {parameter.name}=none.",
                    )

    def _require_callable(self) -> None:
        strangers = [p.name for p in self._unbound() if p.default is Parameter.empty]
        lacking = self._lacking()
        required = [spec.name for spec in lacking if spec.required and not self.has_kwargs]
        if not (required or strangers):
            return
        cause = (
            f"it has no parameter for {required[0]}."
            if required
            else f"its parameter '{strangers[0]}' has no default, and is nothing that {self._op.name} has."
        )
        mapping = f"{_how_to_map(_likely_pairs(strangers, lacking))}; or " if strangers and lacking else ""
        constant = f" A constant is given as in --declare values={strangers[0]}=1." if strangers else ""
        raise self._error(cause, f"arguments go by name, so {mapping}{self._how_to_wrap()}{constant}")

    def require_parameters(self, tensors: Sequence[str]) -> None:
        """A call with these tensors is skipped for want of a parameter only if that is surely meant."""
        lacking = [
            s for s in self._lacking() if s.name in tensors and s.name not in self._declared.unsupported
        ]
        unbound = [p for p in self._unbound() if p.name not in self._mapped]
        strangers = [p.name for p in unbound if _may_be_a_tensor(p) and not is_familiar(p.name, self._op)]
        defining = [spec.name for spec in lacking if spec.is_gate_or_step and not self.has_kwargs]
        if lacking and strangers:
            names = [spec.name for spec in lacking]
            raise self._error(
                f"it has no parameter for {_listed(names)}, and it is not known what {_listed(strangers)} "
                f"may be. Left at None, whatever it does with {'them' if strangers[1:] else 'that'} "
                "would never be judged.",
                f"{_how_to_map(_likely_pairs(strangers, lacking))}. To leave one at its default, "
                f"give it the name none, as in --names {strangers[-1]}=none.",
            )
        if defining:
            theirs = [p.name for p in unbound if p.default is None] or ["THEIRS"]
            mapping = _how_to_map(dict(zip(theirs, defining, strict=False)))
            raise self._error(
                f"it has no parameter for {_listed(defining)}, without which it is another operator.",
                f"if a parameter has another name, {mapping}. If it has none, say so "
                f"with --declare unsupported={','.join(defining)} or declare(unsupported={defining}).",
            )
