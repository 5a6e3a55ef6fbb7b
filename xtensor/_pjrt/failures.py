"""Turns XLA's error dumps into short errors."""

import re

from xtensor.errors import CompileError, OutOfMemoryError

_LONGEST_SUMMARY = 400
_STATUS_PREFIX = re.compile(r"^(?:[A-Z_]{5,}: |Error dispatching computation: )+")
_OUT_OF_MEMORY = re.compile(r"^RESOURCE_EXHAUSTED|out[ _]of[ _]memory", re.IGNORECASE)
_REQUEST = re.compile(r"allocat\w+ (?:of )?([\d.]+) ?(bytes|B|[KMGTPE]iB)")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def summarize(error: BaseException) -> str:
    """The line of the message that says what went wrong, without status codes."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    line = _STATUS_PREFIX.sub("", next((line for line in lines if "error: " in line), lines[0]))
    return line if len(line) <= _LONGEST_SUMMARY else line[:_LONGEST_SUMMARY] + "..."


def explain(error: BaseException) -> Exception:
    """The exception to raise in place of an XlaError from a transfer or an execution."""
    message = str(error)
    if "CpuCallback error" in message or "GpuCallback error" in message:
        # The message is the callback's traceback, which ends with its exception.
        return RuntimeError(f"A host callback failed: {message.strip().splitlines()[-1]}")
    if _OUT_OF_MEMORY.search(message):
        request = _REQUEST.search(message)
        detail = f"could not allocate {_readable_size(*request.groups())}" if request else summarize(error)
        return OutOfMemoryError(
            f"Out of device memory: {detail}. Use smaller tensors, or free some. "
            "On a GPU, XLA_CLIENT_MEM_FRACTION sets the share of the memory that a process may take."
        )
    if "deleted" in message:
        return RuntimeError("A tensor was used after its buffer was donated or deleted.")
    return RuntimeError(f"XLA failed: {summarize(error)}")


def explain_compile_failure(error: BaseException) -> Exception:
    return CompileError(f"XLA could not compile the program: {summarize(error)}")


def _readable_size(amount: str, unit: str) -> str:
    if unit not in ("bytes", "B"):
        return f"{amount} {unit}"
    size = int(float(amount))
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.2f} {_UNITS[power]}" if power else f"{size} bytes"
