import traceback
from pathlib import Path

# The files through which PyTorch enters a dispatch mode.
_DISPATCH = ("/torch/_ops.py", "/torch/_compile.py", "/torch/_dynamo/eval_frame.py")


class InputError(ValueError):
    """The caller's mistake: what arrived, why it cannot work, and what to change."""

    def __init__(self, problem: str, cause: str, fix: str) -> None:
        super().__init__(problem, cause, fix)
        self.problem, self.cause, self.fix = problem, cause, fix

    def __str__(self) -> str:
        return f"{self.problem}\n  cause: {self.cause}\n  fix:   {self.fix}"


class Unavailable(RuntimeError):
    """The implementation exists but cannot run here, as `cuda` without a GPU."""


class Unsupported(Exception):
    """Raised by a kernel to have a case skipped."""


class Excluded(Unsupported):
    """The kernel's signature, or a declaration, rules the case out."""


class Unimplemented(Unsupported):
    """The kernel raised NotImplementedError: no wrong result, but no request to skip the case either."""


class Unwanted(Excluded):
    """The kernel might serve the case without this tensor."""

    def __init__(self, message: str, tensor: str) -> None:
        super().__init__(message)
        self.tensor = tensor


class WrongResult(Exception):
    """A kernel returned something that cannot be compared with the oracle."""


class Crashed(Exception):
    """A process that the kernel runs in has ended."""


class TimedOut(Exception):
    """A process that the kernel runs in does not answer."""


def summarize(error: BaseException) -> str:
    """The exception and where it was raised, short enough for a report."""
    if isinstance(error, WrongResult | Crashed | TimedOut):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    theirs = [frame for frame in theirs if not frame.filename.endswith(_DISPATCH)]
    place = f" (at {Path(theirs[-1].filename).name}:{theirs[-1].lineno})" if theirs else ""
    text = " ".join(str(error).split())
    if len(text) > 600:  # compilers put the reason last
        text = f"{text[:250]} ... {text[-350:]}"
    return f"{type(error).__name__}{text and ': '}{text}{place}"


def parts_of(error: BaseException) -> list[str]:
    """Any error in running a reference, as the parts of an InputError."""
    known = error if isinstance(error, InputError) else None
    parts = known.args if known else ("the reference cannot run.", summarize(error), "see docs/define.md.")
    return [part.encode(errors="backslashreplace").decode() for part in parts]
