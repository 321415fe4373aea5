"""What `layer_norm`'s samples cannot say: its forms of call, and its precision."""

import pytest
import torch
from torch.nn.functional import layer_norm
from torch.testing import assert_close

import infini.ops as ops


def test_our_order_and_torchs():
    x, (weight, bias), out = torch.randn(2, 3, 8), torch.randn(2, 8), torch.empty(2, 3, 8)
    wanted = layer_norm(x, (8,), weight, bias, 0.1)
    assert_close(ops.layer_norm(x, weight, bias, 0.1), wanted)
    assert_close(ops.layer_norm(x, (8,), weight, eps=0.1, bias=bias), wanted)
    assert ops.layer_norm(x, [8], weight, bias, 0.1, out) is out
    assert_close(out, wanted)
    assert_close(ops.layer_norm(x, None, bias), layer_norm(x, (8,), None, bias))
    assert_close(ops.layer_norm(x, x.shape[1:]), layer_norm(x, (3, 8)))
    for arguments in [([3],), ([],), (weight[1:],), ((3, 8), weight)]:
        with pytest.raises(ValueError, match=r"`layer_norm`: .*shape"):
            ops.layer_norm(x, *arguments)


@pytest.mark.parametrize("name", ["layer_norm"])
@pytest.mark.parametrize("width", [1000, 20000])
def test_a_large_mean_does_not_cancel_the_variance(target, name, width):
    x = target.randn(3, width) + 1000
    assert_close(target.call(name, x), layer_norm(x.double(), (width,)).float(), atol=1e-3, rtol=0)
