"""One call of a compiled function, from its forward graph to its backward graph."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from xtensor._core.context import Scope
from xtensor.errors import XtensorError
from xtensor.torch._errors import as_pytorch_would
from xtensor.torch._executors import Execute, on_simulator, run_directly
from xtensor.torch._nans import NanWatch
from xtensor.torch._options import Options
from xtensor.torch._runner import GraphRunner, draw_keys

# AOTAutograd passes such a function one list, and keeps no other reference to the arguments.
BoxedFunction = Callable[[list[object]], list[object]]
_METADATA_KEY = "xtensor"

# While a step is compared or recorded, this runs each of its programs.
judge: contextvars.ContextVar[Execute | None] = contextvars.ContextVar("the judge of programs", default=None)


class _CompiledCall:
    """The backward graph runs with the forward one's settings, although later, and on CUDA on another thread."""

    def __init__(self, options: Options) -> None:
        settings = options.current_settings()
        self._nans = NanWatch(settings) if settings.debug_nans or settings.debug_infs else None
        self._settings = settings.replace(debug_nans=False, debug_infs=False) if self._nans else settings
        self._device = options.device
        self._execute = judge.get() or (on_simulator(options.simulator) if options.simulator else run_directly)
        # A judge and the simulator see each program at its exact sizes.
        self._bucketing = options.bucketing if self._execute is run_directly else None

    def run(self, runner: GraphRunner, arguments: list[object]) -> list[object]:
        with self._running():
            keys = draw_keys(runner.key_count)
            if self._nans is None:
                return runner.run(arguments, keys, self._execute, self._device, self._bucketing)
            results = runner.run(list(arguments), keys, self._execute, self._device, self._bucketing)
            self._nans.inspect(runner, arguments, keys, results, self._device)
            return results

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """The runner's own views and copies are hidden from any dispatch mode."""
        try:
            with Scope(None, self._settings, None), torch._C._DisableTorchDispatch():
                yield
        except XtensorError as error:
            raise as_pytorch_would(error) from error.__cause__


_current: contextvars.ContextVar[_CompiledCall] = contextvars.ContextVar("the compiled call that is running")


def with_options(compiled: Callable[..., Sequence[object]], options: Options) -> Callable[..., Sequence[object]]:
    """`compiled` is what AOTAutograd has made of `forward_function` and `backward_function`."""

    def run(*arguments: object) -> Sequence[object]:
        call = _CompiledCall(options)
        first_node = torch.autograd._get_sequence_nr()
        token = _current.set(call)
        try:
            results = compiled(*arguments)
        finally:
            _current.reset(token)
        if (node := _backward_node([*results, *arguments], first_node)) is not None:
            node.metadata[_METADATA_KEY] = call
        return results

    return run


def _backward_node(tensors: Iterable[object], first: int) -> torch.autograd.graph.Node | None:
    """The autograd node that will run the backward graph. The call's own nodes are numbered from `first`."""
    if torch.autograd._get_sequence_nr() == first:
        return None
    for tensor in tensors:
        pending = [tensor.grad_fn] if isinstance(tensor, torch.Tensor) else []
        while pending:
            node = pending.pop()
            if node is None or node._sequence_nr() < first:
                continue
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return node
            pending += [earlier for earlier, _ in node.next_functions]
    return None


def forward_function(runner: GraphRunner) -> BoxedFunction:
    return _boxed(lambda arguments: _current.get().run(runner, arguments))


def backward_function(runner: GraphRunner) -> BoxedFunction:
    return _boxed(lambda arguments: torch._C._current_autograd_node().metadata[_METADATA_KEY].run(runner, arguments))


def _boxed(function: BoxedFunction) -> BoxedFunction:
    vars(function)["_boxed_call"] = True
    return function
