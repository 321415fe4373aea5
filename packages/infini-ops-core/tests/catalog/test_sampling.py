"""The sampler's distribution, stream and edges."""

import math
import random

import pytest
import torch

import infini.ops as ops
from infini.ops._catalog.common.philox import philox
from support import FLOATS, GPU_TARGETS, TARGETS, UNSANITIZED_TARGETS, Target, capture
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
@pytest.mark.parametrize("target", [TARGETS[1], GPU_TARGETS[1]])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
@pytest.mark.parametrize("has_min_p", [False, True])
def test_a_kernel_draws_the_tokens_of_slot_8(target, name, dtype, order, has_min_p):
    rng = random.Random(order)
    for vocabulary in (2, 577, 5000, *((20011,) if target.device == "cpu" else (50257, 131072))):
        logits = rng.choice([0.3, 4]) * target.randn(24, vocabulary, dtype=dtype) - 3
        top_k = torch.tensor(rng.choices([0, 1, 2, 50, 3000, vocabulary - 1], k=24))
        top_p = torch.tensor(rng.choices([1e-4, 0.3, 0.9, 1], k=24))
        min_p = torch.tensor(rng.choices([0, 0.01, 0.5, 2], k=24), device=target.device)
        arguments = logits, top_k.to(target.device), top_p.to(target.device), None, order
        options = {"seed": 3, "temperature": 0.8, "min_p": min_p if has_min_p else None}
        wanted, actual = (
            side.call(name, *arguments, **options) for side in (Target(target.device), target)
        )
        assert actual.tolist() == wanted.tolist()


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


@sampler
def test_min_p_is_a_share_of_the_likeliest_after_the_temperature(target, name):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]], device=target.device).log().expand(400, 4)
    for min_p, heat, kept in [(0, 1, 4), (0.2, 1, 3), (0.2, 0.5, 2), (0.7, 1, 1), (5, 1, 1)]:
        tokens = target.call(name, logits, 0, 1.0, seed=0, min_p=min_p, temperature=heat)
        assert tokens.unique().tolist() == [*range(kept)]


@sampler
def test_an_invariant_row_draws_the_same_in_any_batch(target, name):
    logits, seeds = target.randn(40, 3000), torch.arange(40, device=target.device)

    def draw(rows, **options):
        return target.call(name, logits[rows], 0, 0.9, seed=seeds[rows], offset=5, **options)

    whole = draw(slice(None), batch_invariant=True)
    for rows in ([7], [39, 2, 7], [*range(39, -1, -1)]):
        assert draw(rows, batch_invariant=True).equal(whole[rows])
    assert draw([7]).equal(whole[[7]])
    assert not draw(slice(None)).equal(whole)


@pytest.mark.parametrize("name", ["top_k_top_p_probs_from_logits"])
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
def test_the_filtered_probabilities(target, name, order):
    rng = random.Random(order)
    for _ in range(30):
        logits = 2 * target.randn(1, rng.choice([1, 21, 900]), dtype=rng.choice(FLOATS))
        limits = rng.choice([0, 1, 5, 300]), rng.choice([0.1, 0.8, 1.0])
        options = {"temperature": rng.choice([0.5, 2]), "min_p": rng.choice([0, 0.03])}
        wanted = kept_probabilities(logits[0].cpu(), *limits, order, **options)
        actual = target.call(name, logits, *limits, order, **options)
        torch.testing.assert_close(actual[0].cpu(), wanted.float(), rtol=1e-5, atol=0)
    edges = torch.tensor([[1, 3, 3], [torch.nan] * 3], device=target.device)
    assert target.call(name, edges, 0, 1, temperature=0).tolist() == [[0, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize("name", ["apply_penalties"])
def test_penalties(target, name):
    logits = torch.tensor([[2.0, -2, 2, -2, 2, -torch.inf]] * 2, device=target.device)
    prompt = torch.tensor([[0, 1, 1, 6], [-1, -1, 6, 99]], device=target.device)
    outputs = torch.tensor([[2, 2, 3, 5], [6, 6, 6, 4]], device=target.device)
    wanted = [[1, -4, 0, -4.75, 2, -torch.inf], [2, -2, 2, -2, -0.25, -torch.inf]]
    repetition = torch.tensor([2.0, 4.0])
    assert target.call(name, logits, prompt, outputs, 0.5, 0.25, repetition).tolist() == wanted
    target.call(name, logits, prompt, outputs, 0.5, 0.25, repetition, out=logits)
    assert logits.tolist() == wanted


@pytest.mark.parametrize("name", ["compute_token_logprobs"])
def test_log_probabilities(target, name):
    logits = torch.tensor([[1000, 1000, -torch.inf, 992]], device=target.device).bfloat16()
    actual = target.call(name, logits, torch.tensor([[3, 2, 0]], device=target.device))
    wanted = torch.tensor([[-8, -torch.inf, 0]]) - math.log(2 + math.exp(-8))
    torch.testing.assert_close(actual.cpu(), wanted)
    with pytest.raises(IndexError, match="`token_ids` must be from 0 to 3"):
        ops.compute_token_logprobs(logits.cpu(), torch.tensor([[4]]))


@pytest.mark.parametrize("name", ["chain_speculative_sampling"])
def test_verified_drafts_follow_the_target(target, name):
    batch, (drafts, targets) = 30000, torch.randn(2, 3, 6).softmax(2)
    ids = drafts[:2].multinomial(batch, replacement=True).T
    given = drafts[:2].expand(batch, 2, 6), ids, targets.expand(batch, 3, 6)
    tokens = target.call(name, *(tensor.to(target.device) for tensor in given), seed=1).cpu()
    reach = torch.cat([torch.ones(1), drafts.minimum(targets).sum(1)[:2].cumprod(0)])
    for place in range(3):
        counts = tokens[:, place].add(1).bincount(minlength=7)
        wanted = batch * torch.cat([1 - reach[place, None], reach[place] * targets[place]])
        # Chi-squared with 6 degrees of freedom passes this once in 10,000.
        assert ((counts - wanted) ** 2 / wanted).nan_to_num(0).sum() < 27.9
    assert ((tokens[:, :2] == ids) | (tokens[:, 1:] == -1)).all()


@pytest.mark.parametrize("name", ["chain_speculative_sampling"])
def test_a_greedy_draft_is_kept_up_to_its_first_mistake(target, name):
    certain = torch.eye(5, device=target.device)
    ids = torch.tensor([[1, 2, 3], [1, 4, 3], [0, 2, 3]], device=target.device)
    tokens = target.call(name, certain[ids], ids, certain[1:].expand(3, 4, 5))
    assert tokens.tolist() == [[1, 2, 3, 4], [1, 2, -1, -1], [1, -1, -1, -1]]
