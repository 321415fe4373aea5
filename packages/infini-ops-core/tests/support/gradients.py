"""Holds gradients to those of torch's autograd in fp64."""

import torch


def exact(*tensors):
    return [t.detach().cpu().double().requires_grad_() for t in tensors]


def assert_near(actual, wanted):
    slack = 2e-5 if actual.dtype is torch.float32 else 2 * torch.finfo(actual.dtype).eps
    bound = slack * (wanted.abs() + wanted.square().mean().sqrt())
    assert ((actual.cpu().double() - wanted).abs() <= bound).all()


def assert_all_near(found, result, wide, grad):
    """`found` are the gradients of `wide`, given that of `result`."""
    wanted = torch.autograd.grad(result, wide, grad.cpu().double())
    for pair in zip(found if isinstance(found, tuple) else (found,), wanted, strict=True):
        assert_near(*pair)
