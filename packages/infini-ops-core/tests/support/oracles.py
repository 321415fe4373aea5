"""Expected values in fp64 on the CPU, written apart from the library's own references."""

import torch

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def _div(input, other, rounding_mode=None):
    if rounding_mode is None:
        return input / other
    # A rounding mode is a step function of the quotient, which the contract takes in fp32.
    other = other.float() if torch.is_tensor(other) else other
    return torch.div(input.float(), other, rounding_mode=rounding_mode).double()


def _gemm(a, b, c=None, alpha=1, beta=1, trans_a=False, trans_b=False):
    product = alpha * ((a.mT if trans_a else a) @ (b.mT if trans_b else b))
    return product if c is None or beta == 0 else product + beta * c


def _silu_and_mul(input):
    gate, value = input.tensor_split(2, -1)
    return gate * gate.sigmoid() * value


ORACLES = {
    "add": lambda input, other, alpha=1: input + alpha * other,
    "sub": lambda input, other, alpha=1: input - alpha * other,
    "mul": lambda input, other: input * other,
    "div": _div,
    "cast": lambda input, dtype=None: input,
    "copy": lambda src: src,
    "fill": lambda input, value: torch.zeros_like(input) + value,
    "cat": lambda tensors, dim=0: torch.cat(tensors, dim),
    "gemm": _gemm,
    "matmul": lambda input, other: input @ other,
    "mm": lambda input, mat2: input @ mat2,
    "bmm": lambda input, mat2: input @ mat2,
    "addmm": lambda input, mat1, mat2, beta=1, alpha=1: _gemm(mat1, mat2, input, alpha, beta),
    "linear": lambda input, weight, bias=None: _gemm(input, weight, bias, trans_b=weight.dim() > 1),
    "rms_norm": lambda input, weight, eps=1e-6, weight_offset=0: (
        input
        / ((input**2).mean(-1, keepdim=True) + eps).sqrt()
        * (1 if weight is None else weight + weight_offset)
    ),
    "silu_and_mul": _silu_and_mul,
}
EXACT = ("cast", "copy", "fill", "cat")


def map_tensors(function, keywords):
    def apply(value):
        if isinstance(value, list):
            return [apply(item) for item in value]
        return function(value) if torch.is_tensor(value) else value

    return {name: apply(value) for name, value in keywords.items()}


def expected(name, **keywords):
    inputs = {key: value for key, value in keywords.items() if key not in ("out", "y")}
    return ORACLES[name](**map_tensors(lambda tensor: tensor.cpu().double(), inputs))


def assert_right(name, actual, wanted, slack=None):
    """Within one unit in the last place of 16-bit floats, of an element or of a typical one."""
    wanted = wanted.expand(actual.shape)
    if name in EXACT:
        assert torch.equal(actual.cpu(), wanted.float().to(actual.dtype))
        return
    tolerance = TOLERANCES[actual.dtype]
    typical = float(wanted.abs().nan_to_num(0, 0).mean()) if wanted.numel() else 0
    if wanted.numel() < 8:
        typical = max(typical, 1)  # Too few to say; the inputs are about 1.
    subnormal_unit = torch.finfo(actual.dtype).tiny * torch.finfo(actual.dtype).eps
    got, wanted = actual.cpu().double(), wanted.to(actual.dtype).double()
    if slack is not None:
        got -= (got - wanted).clamp(-slack, slack).nan_to_num()
    torch.testing.assert_close(
        got,
        wanted,
        rtol=tolerance,
        atol=max(tolerance * typical, subnormal_unit),
        equal_nan=True,
    )
