"""Results that an implementation returns, in place of writing its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from infini.ops import _native, _torch_probes
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Run


def without_outputs(run: Run, call: Call) -> Run:
    """`run` as it is, unless it has room for the inputs alone."""
    code = getattr(run, "__code__", None)
    if code is not None and code.co_argcount - inspect.ismethod(run) >= len(call.arguments):
        return run
    parameters = call.declaration.parameters[: len(call.arguments)]
    inputs = [position for position, p in enumerate(parameters) if not p.is_output]
    if takes(run, len(parameters)) or not takes(run, len(inputs)):
        return run

    def run_on_inputs(*arguments: Any) -> Any:
        if (result := run(*[arguments[position] for position in inputs])) is None:
            raise TypeError("it takes no output, so it must return its result")
        return result

    return run_on_inputs


def takes(run: Run, count: int) -> bool:
    try:
        inspect.signature(run, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        pass  # It does not tell.
    return True


def _versions(tensors: Sequence[Tensor]) -> list[int | None]:
    return [None if tensor.is_inference() else tensor._version for tensor in tensors]


def _overlaps(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(_native.overlap([other], [tensor]) != "none" for other in others)


class Delivery:
    """A plan calls this with whatever its function returns, but `None` or its one output."""

    def __init__(self, call: Call) -> None:
        self._returned, self._omitted = call._returned, call._omitted
        self._names = [call.declaration.parameters[position].name for position in call._returned]
        self._is_writer = False

    def before_first_run(self, arguments: Sequence[Any]) -> object:
        return _versions([arguments[position] for position in self._returned])

    def __call__(
        self, result: Any, unshared: int, arguments: Sequence[Any], before: object
    ) -> list[tuple[int, Tensor]]:
        """Fills the outputs, but for those that it returns a tensor in place of.

        `unshared` has a bit for each result that no other Python object refers to.
        """
        outputs = [arguments[position] for position in self._returned]
        # One that writes its outputs may return anything.
        self._is_writer |= before is not None and before != _versions(outputs)
        made = result if isinstance(result, (tuple, list)) else (result,)
        if self._is_writer or not any(isinstance(item, Tensor) for item in made):
            return []
        if len(made) < len(outputs) and not _overlaps(made[0], outputs):
            raise ValueError(f"it returned {len(made)} of the {len(outputs)} outputs")
        adopted, copies = [], []
        for index, (output, tensor) in enumerate(zip(outputs, made, strict=False)):
            if not isinstance(tensor, Tensor) or tensor is output:
                continue
            position = self._returned[index]
            if unshared >> index & 1 and position in self._omitted and _can_be(tensor, output):
                adopted.append((position, tensor))
            elif len(made) >= len(outputs) and not _overlaps(tensor, [output]):
                if tensor.shape != output.shape:
                    raise ValueError(
                        f"it returned shape {list(tensor.shape)} for `{self._names[index]}`, "
                        f"which has shape {list(output.shape)}"
                    )
                is_at_risk = len(outputs) > 1 and _overlaps(tensor, outputs)
                copies.append((output, tensor.clone() if is_at_risk else tensor))
        for output, tensor in copies:
            output.copy_(tensor.detach())
        return adopted


def _can_be(tensor: Tensor, output: Tensor) -> bool:
    """Whether the caller can have it in place of `output`. It may be a reused buffer."""
    return (
        type(tensor) is Tensor
        and tensor.dtype is output.dtype
        and tensor.shape == output.shape
        and tensor.stride() == output.stride()
        and tensor.device == output.device
        and not (tensor.storage_offset() or tensor.requires_grad or tensor.is_conj())
        and not tensor.is_neg()
        and _torch_probes.owns_its_storage(tensor)
    )
