"""scenarios: a serving engine's scheduler, on prefill, decode and draft kernels together."""

import contextlib
import json
import os
import shlex
from dataclasses import replace
from typing import Any

from . import _core
from ._api import Kernel, Report, _words
from ._command import run_command
from ._declared import DECLARATIONS, declared_of, spell_declarations
from ._define import Definition
from ._errors import InputError
from ._kernel import Adapter, Form, as_its_engine_calls

_FLAG_OF = {"prefill": "--impl", "decode": "--decode", "draft": "--draft"}


def _name(function: object) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "kernel"


def _with_python_replays(json_report: str, call: str) -> str:
    report = json.loads(json_report)
    for case in report["cases"]:
        if words := shlex.split(case.get("replay") or "")[-4:]:  # the seed, and the steps or the count
            last = f"steps={words[3]!r}" if words[2] == "--steps" else f"count={words[3]}"
            case["replay"] = f"fla_verify.scenarios({call}, seed={words[1]}, {last})"
    return json.dumps(report)


def _forms(
    op: str, kernels: dict[str, Kernel | None], conventions: list[str | None], declarations: dict[str, Any]
) -> list[Form]:
    """A variant for each role that has a function of its own, or whose engine calls one in its own way."""
    forms, kernel, preset = [], None, None
    for (role, own), text in zip(kernels.items(), conventions, strict=True):
        kernel, preset = kernel if own is None else own, preset if text is None else _core.preset_of(text)
        if not callable(kernel):
            raise InputError(
                f"the {role} kernel is a {type(kernel).__name__}.",
                "the kernels are all callables, or all names that --impl takes.",
                'pass the functions themselves, or name each as "module:function".',
            )
        declared = declared_of(kernel).updated({"preset": preset} | declarations)
        if declared.ranks:
            raise InputError(
                f"the {role} kernel is declared with ranks.",
                "scenarios call a function in this process alone.",
                "judge it on ranks with check or fuzz.",
            )
        ways = as_its_engine_calls(Form(op, "", kernel, declared))
        fitting = [form for form in ways if form.variant == role] or ([] if own is None else ways)
        forms += [replace(form, variant=role) for form in fitting[:1]]
    return forms


def scenarios(
    op: str | Definition,
    prefill: Kernel,
    decode: Kernel | None = None,
    draft: Kernel | None = None,
    *,
    count: int | None = None,
    seed: int = 0,
    steps: str | None = None,
    convention: str | None = None,
    decode_convention: str | None = None,
    draft_convention: str | None = None,
    **settings: Any,
) -> Report:
    """Plays a scheduler that admits, prefills, decodes, drafts and evicts requests on one state pool.

    Every request must get what it would get alone. A failure shrinks to a few `steps`, which replay it.
    A kernel or a convention that is left out is the one before it. `settings` are those of `check`, and
    apply to all the kernels; `declare` gives one kernel its own. docs/serving.md is the reference.
    """
    given = {"prefill": prefill, "decode": decode, "draft": draft}
    kernels = {role: kernel for role, kernel in given.items() if kernel is not None}
    conventions = {
        "convention": convention,
        "decode_convention": decode_convention,
        "draft_convention": draft_convention,
    }
    flags = {"count": count, "seed": seed, "steps": steps, **conventions}
    declarations = {name: value for name, value in settings.items() if name in DECLARATIONS}
    names = {role: os.fspath(x) for role, x in kernels.items() if isinstance(x, str | os.PathLike)}

    with contextlib.ExitStack() as stack:
        defined = stack.enter_context(op.served()) if isinstance(op, Definition) else {}
        name = _core.find_operator(op.name if isinstance(op, Definition) else op).name
        words = ["scenarios", name, *_words(settings)]
        words += [f"--{flag.replace('_', '-')}={x}" for flag, x in flags.items() if x is not None]
        if len(names) == len(kernels):
            words += [f"{_FLAG_OF[role]}={kernel}" for role, kernel in names.items()]
            report = run_command([*words, *spell_declarations(declarations)], defined)
            if not defined:
                return Report(report)
        else:
            adapter = Adapter(_name(prefill), _forms(name, given, list(conventions.values()), declarations))
            words.append("--impl=caller")
            report = run_command(words, defined, lambda fd: _core.serve_in_place(fd, adapter))
        call = ["op" if defined else repr(name)]
        call += [f"{role}={repr(names[role]) if names else _name(x)}" for role, x in kernels.items()]
        call += [f"{key}={x!r}" for key, x in (conventions | settings).items() if x is not None]
        return Report(_with_python_replays(report, ", ".join(call)))
