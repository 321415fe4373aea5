"""Kernels that start before the last has ended still see all that it wrote."""

import pytest
import torch

import infini.ops as ops
from support import Target, capture, pinned

pytestmark = pytest.mark.gpu
CUDA = Target("cuda", "vendor")
DEPTH, HEADS, BLOCK, BLOCKS = 128, 8, 16, 32
WIDTH = HEADS * DEPTH


class Layer:
    """Each call reads what the one before wrote, weights and indices included."""

    def __init__(self, rows, product_slot):
        torch.manual_seed(0)
        self.product = pinned(product_slot)
        self.x, self.residual = self.randn(2, rows, WIDTH)
        self.norm, self.angles = self.randn(WIDTH), self.randn(BLOCKS * BLOCK, DEPTH)
        self.up, self.down = self.randn(2 * WIDTH, WIDTH) / 32, self.randn(WIDTH, WIDTH) / 32
        self.caches = self.randn(2, BLOCKS, BLOCK, HEADS, DEPTH)
        self.table = torch.arange(BLOCKS, dtype=torch.int32, device="cuda").repeat(rows, 1)
        self.order = torch.randperm(BLOCKS * BLOCK, dtype=torch.int32, device="cuda")[:, None]
        self.lengths = self.order[:rows, 0].clone()
        self.inputs, self.state = self.randn(rows, WIDTH, 3), CUDA.randn(rows, HEADS, DEPTH, DEPTH)
        self.codes = torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8, device="cuda")

    @staticmethod
    def randn(*shape):
        return CUDA.randn(*shape, dtype=torch.bfloat16)

    def step(self, after_each):
        def call(name, *args, config=pinned(0), **keywords):  # noqa: B008
            result = getattr(ops, name)(*args, config=config, **keywords)
            after_each()
            return result

        call("mul", self.up, -1, out=self.up)
        x = call("silu_and_mul", call("linear", self.x, self.up, config=self.product))
        places = call("embedding", self.lengths, self.order).view(-1)
        q = x.view(-1, HEADS, DEPTH)
        call("rotary_embedding", places, q, None, self.angles, DEPTH, True)
        call("reshape_and_cache_flash", q, q, places, None, None, "auto", *self.caches)
        call("copy", places, out=self.lengths)
        paging = {"cache_seqlens": self.lengths, "block_table": self.table}
        x = call("flash_attn_with_kvcache", q[:, None], *self.caches, **paging).view(-1, WIDTH)
        x = call("cat", [x[:, WIDTH // 2 :], x[:, : WIDTH // 2]], 1)
        x = call("causal_conv1d", x[:, None], x[0].view(-1, 1), None, self.inputs)
        q = x.view(-1, 1, HEADS, DEPTH)
        q, k = call("fused_rotary", q, q, x[..., :DEPTH], x[..., -DEPTH:])
        gates = {"A_log": q[0, 0, :, 0], "use_qk_l2norm": True}
        v = call("gated_delta_rule", q, k, k, q[..., 1], q[..., 2], self.state, **gates)
        x = call("sigmoid", call("rms_norm_gated", v, q, v[0, 0, 0]).view(-1, WIDTH))
        layout = {"format": "int8", "group_size": WIDTH}
        x = call("dequantized_linear", x, self.codes, x[0].view(-1, 1), **layout)
        call("copy", call("copy", self.down).T, out=self.down)
        call("linear", x, self.down, out=self.x, config=self.product)
        call("fused_add_rms_norm", self.x, self.residual, self.norm, 1e-5)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("product_slot", [0, 1])
@pytest.mark.parametrize("in_graph", [False, True])
def test_queued_calls_give_what_lone_ones_do(rows, product_slot, in_graph):
    lone, queued = Layer(rows, product_slot), Layer(rows, product_slot)
    for _ in range(30):
        lone.step(torch.cuda.synchronize)

    def run():
        for _ in range(30):
            queued.step(lambda: None)

    if in_graph:
        with capture(graph := torch.cuda.CUDAGraph()):
            run()
        graph.replay()
    else:
        torch.cuda._sleep(100_000_000)  # So that the launches queue up.
        run()
    assert lone.x.isfinite().all()
    for name in ("x", "residual", "caches", "lengths", "inputs", "state"):
        assert torch.equal(getattr(queued, name), getattr(lone, name))
