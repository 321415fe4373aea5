"""The sampler's distribution, stream and edges."""

import random

import pytest
import torch

import infini.ops as ops
from infini.ops._catalog.common.philox import philox
from support import FLOATS, GPU_TARGETS, UNSANITIZED_TARGETS, Target, capture
from support.transformer_oracles import kept_probabilities, philox_words

NAME = "top_k_top_p_sampling_from_logits"
sampler = pytest.mark.parametrize("name", [NAME])


# Random123's published test vectors.
@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_known_answers(counter, key, words):
    assert list(philox_words(counter, key)) == words
    assert list(map(int, philox(torch.tensor(counter), torch.tensor(key)))) == words


@sampler
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (-1, 0.7), (6, 0.7), (99, 2)])
@pytest.mark.parametrize("temperature", [1, 2.5])
def test_draws_follow_the_distribution(target, name, order, top_k, top_p, temperature):
    logits, draws = torch.randn(1, 21), 20000
    wanted = draws * kept_probabilities(logits[0], top_k, top_p, order, temperature)
    rows = torch.zeros(draws, dtype=torch.int32, device=target.device)
    tokens = target.call(
        name, logits.to(target.device), top_k, top_p, rows, order, seed=5, temperature=temperature
    )
    counts, kept = tokens.cpu().bincount(minlength=21), wanted > 0
    assert torch.equal(counts > 0, kept)
    # Chi-squared with at most 20 degrees of freedom passes this once in 10,000.
    assert ((counts - wanted)[kept] ** 2 / wanted[kept]).sum() < 52.4


@sampler
@pytest.mark.parametrize("target", GPU_TARGETS[1:2])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
def test_a_kernel_draws_the_tokens_of_slot_8(target, name, dtype, order):
    rng = random.Random(order)
    for vocabulary in (2, 577, 5000, 50257, 131072):
        logits = rng.choice([0.3, 4]) * target.randn(24, vocabulary, dtype=dtype) - 3
        top_k = torch.tensor(rng.choices([0, 1, 2, 50, 3000, vocabulary - 1], k=24))
        top_p = torch.tensor(rng.choices([1e-4, 0.3, 0.9, 1], k=24))
        arguments = logits, top_k.cuda(), top_p.cuda(), None, order
        wanted = Target("cuda").call(name, *arguments, seed=3, temperature=0.8)
        assert target.call(name, *arguments, seed=3, temperature=0.8).tolist() == wanted.tolist()


@sampler
def test_a_seed_and_offset_fix_the_tokens(target, name):
    logits = target.randn(64, 300)

    def draw(**keywords):
        return target.call(name, logits, 0, 1.0, **keywords).tolist()

    first = draw(seed=2**64 - 1, offset=4)
    assert (
        first == draw(seed=-1, offset=torch.full((64,), 4)) == draw(seed=torch.tensor(-1), offset=4)
    )
    assert (
        len({str(x) for x in (first, draw(seed=-1), draw(seed=1, offset=4), draw(), draw())}) == 5
    )
    repeats = [(torch.manual_seed(3), draw())[1] for _ in range(2)]
    assert repeats[0] == repeats[1]


@sampler
@pytest.mark.parametrize("temperature", [1, 0, 1e-38, torch.inf])
def test_bad_rows_stay_in_range_and_spoil_no_other(target, name, temperature):
    logits = target.randn(6, 50)
    before = target.call(name, logits, 10, 0.9, seed=1, temperature=temperature)
    logits[0], logits[1], logits[2] = torch.nan, -torch.inf, -torch.inf
    logits[2, 31], logits[3, 7], logits[4, 1:] = -5, torch.inf, torch.nan
    tokens = target.call(name, logits, 10, 0.9, seed=1, temperature=temperature)
    assert tokens.tolist() == [0, 0, 31, 7, 0, before[5]]
    with pytest.raises(ValueError, match="NaN"):
        target.call(name, logits, 10, 0.9, check_nan=True)


@sampler
def test_ways_to_be_greedy(target, name):
    logits = target.randn(4, 577)
    out = torch.empty(4, dtype=torch.int64, device=target.device)
    heats = torch.tensor([0, 0, 1e-6, 0])
    for top_k, top_p, heat in [(1, 1, 1), (0, 0, 1), (0, 1, 0), (0, 1, heats)]:
        assert torch.equal(
            target.call(name, logits, top_k, top_p, out=out, temperature=heat), logits.argmax(1)
        )
    assert target.call(name, logits, 1, 1).dtype is torch.int32


@sampler
def test_tied_tokens_are_kept_together(target, name):
    logits = torch.tensor([[0.0, 3, 3, 1, 3]], device=target.device).expand(200, 5)
    for top_k, top_p in [(2, 1), (0, 0.1)]:
        assert target.call(name, logits, top_k, top_p, seed=0).unique().tolist() == [1, 2, 4]


def test_settings_may_be_given_per_row_or_per_draw():
    logits, rows = torch.randn(2, 50), torch.tensor([1, 1, 0])
    sample = getattr(ops, NAME)
    per_row = sample(logits, torch.tensor([1, 30]), 1, rows, seed=1)
    assert torch.equal(per_row, sample(logits, torch.tensor([30, 30, 1]), 1, rows, seed=1))
    with pytest.raises(IndexError, match="`indices`"):
        sample(logits, 1, 1, rows + 1)


@sampler
@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
def test_unseeded_draws_vary_when_a_graph_is_replayed(target, name):
    logits, graph, seen = target.randn(8, 1000), torch.cuda.CUDAGraph(), set()
    with capture(graph):
        tokens = target.call(name, logits, 0, 1.0)
    for _ in range(100):
        graph.replay()
        seen.add(str(tokens.tolist()))
    assert len(seen) == 100
