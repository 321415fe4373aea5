"""Replays, through `infini.ops`, the ATen calls that torch's OpInfo samples make.

Importing those samples changes torch's settings for good, so this runs in a process of its own.
"""

import collections
import contextlib
import functools
import itertools
import json
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS

FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")
GUARD = 4
assert_equal = functools.partial(torch.testing.assert_close, equal_nan=True)


def is_out(argument):
    return argument.kwarg_only and argument.alias_info is not None and argument.alias_info.is_write


def our_name(function):
    name = function.overloadpacket.__name__
    return "internal" + name if name.startswith("_") else name


@functools.cache
def out_overload(function):
    if function.namespace != "aten" or our_name(function) in DECLARATIONS:
        return None
    own = [(a.name, str(a.type)) for a in function._schema.arguments]
    bare = [pair for pair in own if pair[0] not in FACTORY_OPTIONS]
    for name in function.overloadpacket.overloads():
        other = getattr(function.overloadpacket, name)
        arguments = other._schema.arguments
        inputs = [(a.name, str(a.type)) for a in arguments if not is_out(a)]
        if inputs in (own, bare) and len(arguments) - len(inputs) == len(function._schema.returns):
            return other if any(map(is_out, arguments)) else None
    return None


def tree_leaves(tree):
    return tree_flatten(tree)[0]


def cloned(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


class Recorder(TorchDispatchMode):
    def __init__(self, most):
        super().__init__()
        self.calls, self._most = collections.defaultdict(list), most

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_wanted = out_overload(function) and len(self.calls[function]) < self._most
        kept = is_wanted and cloned((args, kwargs))
        result = function(*args, **kwargs)
        tensors = [t for t in tree_leaves((kept, result)) if torch.is_tensor(t)]
        if kept and all(t.layout is torch.strided and not t.is_quantized for t in tensors):
            self.calls[function].append(kept)
        return result


def record(device, most):
    """Inference mode shows composite operators whole, and a backward pass shows the rest."""
    recorder = Recorder(most)
    torch.manual_seed(0)
    for info in op_db:
        dtypes = info.supported_dtypes(device)
        dtype = next((d for d in (torch.float32, torch.int64, torch.cfloat) if d in dtypes), None)
        differentiates = info.supports_autograd and dtype is torch.float32
        samples = info.sample_inputs_func(info, device, dtype, differentiates) if dtype else ()
        for sample in itertools.islice(samples, most):
            run = functools.partial(info.op, sample.input, *sample.args, **sample.kwargs)
            with contextlib.suppress(Exception), torch.inference_mode(), recorder:
                run()
            with contextlib.suppress(Exception), recorder:
                results = tree_leaves(run())
                sum(t.sum().real for t in results if t.requires_grad).backward()
    return recorder.calls


def is_tensor_input(argument):
    return "Tensor" in str(argument.type)


def seed():
    """`torch.manual_seed` formats a traceback for each device that is not in use."""
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(0)


def seeded(function, *args, **kwargs):
    seed()
    return function(*cloned(args), **cloned(kwargs))


def guarded(like, buffers):
    """A view, with other elements on both sides of it."""
    buffers.append(like.new_full((like.numel() + 2 * GUARD,), 1))
    return buffers[-1][GUARD:-GUARD].view(like.shape)


def replay(function, args, kwargs):
    """By keyword, and then with outputs in both positional orders."""
    writing, operator = out_overload(function), getattr(ops, our_name(function))
    arguments = [a for a in writing._schema.arguments if not is_out(a)]
    given = dict(zip([a.name for a in function._schema.arguments], args, strict=False)) | kwargs
    given = {a.name: given.get(a.name, a.default_value) for a in arguments}
    early = [given[a.name] for a in arguments if not a.kwarg_only]
    late = {a.name: given[a.name] for a in arguments if a.kwarg_only}
    try:
        wanted = seeded(function, *early, **late)
    except IndexError:  # Torch's deterministic scatters on CUDA fail on 0-d tensors.
        if any(torch.is_tensor(t) and t.is_cuda and t.dim() == 0 for t in tree_leaves(given)):
            return False
        raise
    if any(tensor is None for tensor in tree_leaves(wanted)):
        return False

    ours = {"from": "from_"} | ({} if "input" in given else {"self": "input"})
    codes = {
        a.name
        for a in arguments
        if "int" in str(a.type) and a.name in (*FACTORY_OPTIONS, "memory_format")
    }
    keywords = {
        ours.get(name, name): value
        for name, value in given.items()
        if not (name in codes and isinstance(value, int))
    }
    assert_equal(seeded(operator, **keywords), wanted)
    if len(keywords) < len(given):  # A default that only has a number here.
        return True

    results = wanted if isinstance(wanted, tuple) else (wanted,)
    positional = [a for a in arguments if a.name != "generator"]
    tensors_first = sorted(positional, key=lambda a: not is_tensor_input(a))
    is_mirrored = positional and str(positional[0].type) == "number"  # As `pow(2, x)` is.
    # Torch may write the outputs itself from the second call on.
    for order in 2 * ([positional] if is_mirrored else [tensors_first, positional]):
        buffers = []
        outputs = tree_map_only(torch.Tensor, functools.partial(guarded, buffers=buffers), results)
        seed()
        returned = operator(*cloned([given[a.name] for a in order]), *outputs)
        assert list(map(id, tree_leaves(returned))) == list(map(id, tree_leaves(outputs)))
        assert all((b[:GUARD] == 1).all() and (b[-GUARD:] == 1).all() for b in buffers)
        assert_equal(
            [b[GUARD:-GUARD] for b in buffers], [t.flatten() for t in tree_leaves(results)]
        )
    return True


def main(device, most):
    warnings.simplefilter("ignore")
    passed, failures, recorded = set(), {}, record(device, most)
    torch.use_deterministic_algorithms(True, warn_only=True)  # It fills what is left unwritten.
    for function, calls in recorded.items():
        for args, kwargs in calls:
            try:
                if replay(function, args, kwargs):
                    passed.add(our_name(function))
            except Exception as error:
                failures[str(function)] = f"{type(error).__name__}: {error}"[:300]
    print(json.dumps({"passed": sorted(passed), "failures": failures}))
