"""Each method of slot 0's attention, on batches that its schedule has to cut up."""

import random

import pytest
import torch

import infini.ops as ops
from infini.ops.plugin import Implementation
from support import GPU_TARGETS, nvidia_library, nvidia_versions, pinned
from support.attention_problems import KVCACHE, LARGE, VARLEN, random_problem
from support.layouts import aligned_layout
from support.transformer_oracles import run_and_check, run_guarded

SDPA = "scaled_dot_product_attention"
pytestmark = pytest.mark.parametrize("target", GPU_TARGETS[1:2])
HEADS = LARGE._replace(
    depths=(16, 64, 80, 96, 128, 192, 256),
    widths=(48, 128, 256, 256),
    lengths=(0, 1, 17, 128, 300),
    queries=(1, 1, 3, 20, 40),
)
PROBLEMS = {
    "heads": HEADS,
    "latents": HEADS._replace(depths=(576,), widths=(512,), groups=(16, 70), queries=(1, 1, 2)),
    "decodes": HEADS._replace(
        depths=(64,), batches=(9, 33, 70), lengths=(*[0, 1, 40, 130] * 4, 1500), queries=(1,)
    ),
    "mixes": HEADS._replace(
        depths=(64,), groups=(1, 4), lengths=(5, 70, 1200, 2600), queries=(1, 1, 5, 48, 150)
    ),
}


@pytest.fixture(params=["", "load0", "general"])
def attend(request, install, target):
    """Calls that variant. An emulated GPU changes its size from one call to the next."""
    rng, library = random.Random(request.node.name), nvidia_library()

    def prepare(call, _):
        return library.prepare(call, 0, request.param)

    def call(name, **keywords):
        if target.device == "cpu":
            request.getfixturevalue("emulated")(multiprocessors=rng.choice([1, 5, 16, 50]))
        return getattr(ops, name)(**keywords, config=pinned(21))

    versions = {name: nvidia_versions()[name] for name in (SDPA, VARLEN, KVCACHE)}
    slots = (Implementation(n, 21, prepare=prepare, schema_version=v) for n, v in versions.items())
    install("variant", *slots, device_type=target.device)
    return call


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
@pytest.mark.parametrize("kind", PROBLEMS)
def test_random_problems(target, attend, name, kind, request):
    rng = random.Random(request.node.name)
    for _ in range(10 if kind == "heads" else 3):
        keywords = random_problem(name, target, rng, PROBLEMS[kind])
        if keywords["q"].numel():
            run_guarded(attend, name, keywords, lambda t: in_whole_packs(t, rng))


def in_whole_packs(tensor, rng):
    while True:
        laid = aligned_layout(tensor, rng)
        steps = (laid.tensor.storage_offset(), *laid.tensor.stride()[:-1])
        if tensor.itemsize > 1 or tensor.dtype is torch.bool or not any(n % 16 for n in steps):
            return laid


@pytest.mark.parametrize("window", [(-1, 0), (1500, 0)], ids=str)
def test_a_long_chunk_among_decodes_and_a_prompt(target, attend, window):
    counts, lengths = [0, 1, 70, 50, 1], [0, 900, 4000, 50, 3]
    q, (k, v) = target.randn(122, 4, 64).half(), target.randn(2, sum(lengths), 1, 64).half()
    offsets = torch.tensor([counts, lengths], device=target.device).cumsum(1)
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    given |= {"max_seqlen_q": 70, "max_seqlen_k": 4000, "window_size": window}
    for _ in range(3):
        run_and_check(attend, VARLEN, given | {"sinks": target.randn(4), "return_attn_probs": True})


@pytest.mark.parametrize(("page", "depth"), [(8, 64), (48, 80), (64, 128), (256, 256)])
def test_steps_of_whole_pages_and_of_parts(target, attend, page, depth):
    table = torch.randperm(2 * 768 // page, device=target.device).view(2, -1)
    q, (k, v) = target.randn(2, 9, 8, depth).half(), target.randn(2, 2, 768, 2, depth).half()
    k[0, 512:] = v[0, 512:] = k[1, 300:] = v[1, 300:] = torch.nan
    k, v = (t.view(-1, page, 2, depth)[table.flatten().argsort()] for t in (k, v))
    given = {"q": q, "k_cache": k, "v_cache": v, "block_table": table}
    given |= {"cache_seqlens": torch.tensor([512, 300], device=target.device)}
    for window in ((-1, 0), (247, 0), (200, 0)):
        run_and_check(attend, KVCACHE, given | {"window_size": window})


def test_scores_that_keep_rising(target, attend):
    """The running peak follows them only now and then."""
    query, (key, value) = target.randn(1, 1, 70, 64).abs(), target.randn(2, 1, 1, 900, 64)
    key += torch.linspace(0, 4, 900, device=target.device)[:, None]
    run_and_check(attend, SDPA, {"query": query.half(), "key": key.half(), "value": value.half()})


@pytest.mark.parametrize("heads", [16, 128])
def test_latents_that_are_the_start_of_the_keys(target, attend, heads):
    q, cache = target.randn(3, 1, heads, 576).half(), target.randn(3, 400, 1, 576).half()
    lengths = torch.tensor([400, 0, 70], device=target.device)
    cache[1], cache[2, 70:] = torch.nan, torch.nan
    given = {"q": q, "k_cache": cache, "v_cache": cache[..., :512], "cache_seqlens": lengths}
    run_and_check(attend, KVCACHE, given | {"return_softmax_lse": True})


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_bf16_queries_past_the_range_of_fp16_on_an_fp8_cache(target, attend, size):
    q, (k, v) = target.randn(2, 1, 4, 64), target.randn(2, 2, 50, 1, 64).to(torch.float8_e4m3fn)
    q[:, :, 1], q[:, :, 2] = 0, q[:, :, 2] / 50
    given = {"q": (size * q).bfloat16(), "k_cache": k, "v_cache": v, "softmax_scale": 0.2 / size}
    run_and_check(attend, KVCACHE, given | {"return_softmax_lse": True})


@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (150, 300), (40, 2500)])
@pytest.mark.parametrize("depth", [64, 80])
def test_key_padding(target, attend, queries, keys, depth):
    query = target.randn(5, 2, queries, depth).half()
    key, value = target.randn(2, 5, 2, keys, depth).half()
    mask, places = target.randn(5, 1, 1, keys) > 0, torch.arange(keys)
    mask[0], mask[1, ..., :130], mask[3], mask[4] = False, True, places < 170, places >= 37
    run_and_check(attend, SDPA, {"query": query, "key": key, "value": value, "attn_mask": mask})


def test_packed_decodes_are_right_whatever_max_seqlen_q_says(target, attend):
    q, (k, v) = target.randn(8, 4, 64).half(), target.randn(2, 900, 1, 64).half()
    offsets = torch.tensor([[0, 1, 6, 7, 8], [0, 3, 600, 600, 900]], device=target.device)
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    given |= {"max_seqlen_q": 5, "max_seqlen_k": 900, "causal": True}
    run_and_check(lambda name, **given: attend(name, **given | {"max_seqlen_q": 1}), VARLEN, given)
