"""Records what a function asks of torch and of our operators, as a program."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import infini.ops as ops
from infini.ops._integrations.steps.program import Buffer, Node, Program, Value, values_in
from infini.ops._integrations.swaps import PLAIN_TENSORS, Declined
from infini.ops._registry.operators import DECLARATIONS

Tensors = Sequence[Tensor]
_ATEN: Any = torch.ops.aten
_TAG: Any = torch.Tag
# These reach a tensor's memory with no operator.
_HOST_READS = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr")


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For a look at something that is the same in every step."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def named_arguments(overload: Any, args: Any, keywords: Any) -> dict[str, Any]:
    names = (argument.name for argument in overload._schema.arguments)
    return dict(zip(names, args, strict=False)) | (keywords or {})


def our_call(overload: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A call of `torch.ops.infini` as one of the operator itself, unless it has a config."""
    declaration = DECLARATIONS.get(overload._schema.name.removeprefix("infini::"))
    if overload.namespace != "infini" or declaration is None:
        return None
    given = {p.name: arguments.get(p.name, p.default) for p in declaration.parameters}
    numbers = {name for name in arguments if name.removesuffix("_number") in given} - {*given}
    if arguments.keys() - given.keys() - numbers:
        return None
    for name in numbers:
        if arguments[name] is not None:
            given[name.removesuffix("_number")] = arguments[name]
    return getattr(ops, declaration.name), given


def _is_shaped_by_data(overload: Any, arguments: dict[str, Any]) -> bool:
    if overload is _ATEN.index.Tensor or "index_put" in overload.__name__:
        return any(getattr(i, "dtype", None) is torch.bool for i in arguments["indices"])
    is_dynamic = _TAG.dynamic_output_shape in overload.tags and not arguments.get("output_size")
    return is_dynamic or _TAG.data_dependent_output in overload.tags


class Unmeasured(TorchDispatchMode):
    """For calls that are made once, and so are not worth tuning."""

    def __torch_dispatch__(
        self, overload: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        controls = {"auto_select": False} if overload.namespace == "infini" else {}
        return overload(*args, **(keywords or {}) | controls)


class _Recorder(TorchDispatchMode):
    def __init__(self, weights: Tensors, inputs: Tensors, state: Tensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.refusal: str | None = None
        self.buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        for tensor in (*weights, *inputs, *state):
            storage = tensor.untyped_storage()
            self.buffers[storage] = Buffer(tensor.device).hold(storage, is_weak=True)
        self._writable = {self.value(tensor).buffer for tensor in state}

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason  # The model may catch it.
        raise Declined(reason)

    def value(self, given: Any) -> Any:
        if isinstance(given, (list, tuple)):
            return [self.value(item) for item in given]
        if not isinstance(given, Tensor):
            return given
        if type(given) not in PLAIN_TENSORS or given.is_conj() or given.is_neg():
            self.refuse(f"a step uses a lazy or subclassed tensor, `{type(given).__name__}`")
        storage = given.untyped_storage()
        if storage not in self.buffers:
            # Torch wraps some numbers out of our sight.
            is_number = given.dim() == 0 and given.device.type == "cpu"
            self.buffers[storage] = Buffer(given.device, None, is_number).hold(storage)
        return Value.of(given, self.buffers[storage])

    def _if_new(self, result: Any) -> Value | None:
        if not isinstance(result, Tensor) or result.untyped_storage() in self.buffers:
            return None
        self.buffers[result.untyped_storage()] = buffer = Buffer(result.device)
        return Value.of(result, buffer)

    def __torch_dispatch__(
        self, overload: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        given, name = named_arguments(overload, args, keywords), overload._schema.name
        if overload is _ATEN.lift_fresh.default:  # From `torch.tensor`.
            constant = self.value(args[0].clone())
            constant.buffer.is_constant = True
            self.nodes.append(Node(_ATEN.clone.default, {"self": constant}, [self._if_new(*args)]))
            return args[0]
        if _is_shaped_by_data(overload, given):
            self.refuse(f"a step reads a tensor on the host, in `{name}`")
        if _TAG.nondeterministic_seeded in overload.tags and "attention" not in name:
            self.refuse(f"a step draws random numbers, in `{name}`; call `model.eval()`")
        function, given = our_call(overload, given) or (overload, given)
        arguments = {key: self.value(value) for key, value in given.items()}
        writes = tuple(
            value.buffer
            for argument in overload._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
            for value in values_in(arguments.get(argument.name))
            if _TAG.inplace_view not in overload.tags
        )
        is_foreign = any(buffer.storage and buffer not in self._writable for buffer in writes)
        if is_foreign or name in ("aten::resize_", "aten::set_"):
            self.refuse(f"a step changes the model's own state, in `{name}`")
        returned = overload(*args, **(keywords or {}))
        listed = returned if isinstance(returned, (tuple, list)) else [returned]
        results = [self._if_new(result) for result in listed]
        if writes or any(results):
            self.nodes.append(Node(function, arguments, results, writes))
        return returned


class _HostWatch(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        # A weight's address is only looked at for its alignment.
        if name in _HOST_READS and not (name == "data_ptr" and args[0].requires_grad):
            self._recorder.refuse(f"a step reads a tensor outside torch, through `{name}`")
        return function(*args, **(keywords or {}))


def record(
    work: Callable[[], list[Tensor]], weights: Tensors, inputs: Tensors, state: Tensors
) -> Program:
    """Runs `work`, which may change `state`. Raises `Declined` if a replay could differ from it.

    The program keeps none of those tensors alive.
    """
    recorder = _Recorder(weights, inputs, state)
    with _HostWatch(recorder), Unmeasured(), recorder:
        results = work()
    if recorder.refusal:
        raise Declined(recorder.refusal)
    return Program(recorder.nodes, recorder.value(results))
