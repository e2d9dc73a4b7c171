"""Memories as they are built: heads, masks, hard choices and banks an example."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvmem
from kvmem.diagnosis.reads import product_choices
from kvmem.studies.borrowing import definitions
from kvmem.studies.timing import measured

CAUSAL = torch.ones(48, 48, dtype=torch.bool).tril()


def with_live(live, slots, reads=4096):
    return 2 * torch.randn(reads, slots) + 30 * (torch.randperm(slots) < live)


@given(st.sampled_from([(2, 256), (5, 256), (40, 256), (2, 8), (256, 256), (8, 8)]), st.integers(0, 99))
def test_every_form_of_the_same_reads_agrees_on_dead_slots(sizes, seed):
    torch.manual_seed(seed)
    (live, slots), scores = sizes, with_live(*sizes)
    for form in [
        {"scores": scores},
        {"scores": scores / 1000, "top_k": 1},
        {"weights": scores.softmax(-1)},
        {"scores": scores.softmax(-1)},
        {"choices": scores.argmax(-1).numpy(), "slots": slots},
        {"choices": scores.topk(2).indices, "slots": slots, "top_k": 2},
    ]:
        report = kvmem.diagnose(**form)
        assert (report.status, "dead_slots" in report.codes) == (
            ("faulty", True) if live < slots else ("healthy", False)
        )


def test_three_idle_experts_of_eight_are_dead_and_the_remedy_fits_the_kind():
    assert "load-balancing" in kvmem.diagnose(scores=with_live(5, 8), top_k=2).findings[0].remedy[:30]
    assert kvmem.diagnose(scores=with_live(5, 256), top_k=1).findings[0].remedy.startswith("Restart")


def test_slots_beyond_reach_or_spare_on_purpose_are_not_dead():
    assert kvmem.diagnose(choices=torch.randint(50_000, (200,)), slots=50_000).status == "healthy"
    labels = torch.arange(500) % 10
    scores = 9 * torch.eye(256)[labels]
    assert kvmem.diagnose(scores=scores, labels=labels).status == "healthy"
    assert kvmem.diagnose(scores=scores, slot_mask=torch.arange(256) < 10).status == "healthy"
    assert kvmem.diagnose(scores=scores.masked_fill(torch.arange(256) >= 10, -1e9)).status == "healthy"
    assert kvmem.diagnose(scores=scores).codes == ["dead_slots"]
    assert (
        kvmem.diagnose(weights=torch.nn.functional.pad(scores[:, :10].softmax(-1), (0, 246))).status == "inconclusive"
    )


@pytest.mark.parametrize("fill", [-torch.inf, -1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("mask", [torch.arange(48) >= 2, CAUSAL], ids=["two slots", "causal"])
def test_uniform_attention_is_flat_under_any_mask(fill, mask):
    for scale, codes in [(0.01, ["flat_scores"]), (2, [])]:
        scores = scale * torch.randn(16, 48, 48) + torch.where(mask, 0, fill)
        assert kvmem.diagnose(scores=scores).codes == kvmem.diagnose(weights=scores.softmax(-1)).codes == codes


def test_each_head_has_a_verdict_and_pooled_heads_are_never_healthy():
    queries, keys = torch.randn(8, 4, 64, 16), 3 * torch.randn(4, 32, 16)
    for dead in (1, 3):
        queries[:, :dead] = 0
        scores, expected = queries @ keys.mT / 4, ["faulty"] * dead + ["healthy"] * (4 - dead)
        for report in [
            kvmem.diagnose(queries, keys, heads=1, mask=torch.ones(8, 64)),
            kvmem.diagnose(queries.transpose(1, 2), keys, heads=-2),
            kvmem.diagnose(scores=scores, heads=1),
        ]:
            assert report.status == "faulty" and [head.status for head in report.heads] == expected
        assert kvmem.diagnose(scores=scores).status != "healthy"


@pytest.mark.parametrize(("lead", "leaves", "status"), [(30, False, "faulty"), (8, True, "healthy")])
def test_a_head_that_idles_on_the_first_token_is_not_broken(lead, leaves, status):
    scores = torch.randn(4, 48, 48) + lead * (torch.arange(48) == 0)
    scores[:, 40, 7] += 12 * leaves
    assert kvmem.diagnose(scores=scores, slot_mask=CAUSAL).status == status


def test_one_slot_may_take_each_whole_set():
    keys = torch.randn(32, 6, 16)
    sound, stuck = (3 * keys.gather(1, torch.randint(6, (32, n, 1)).expand(32, 20, 16)) for n in (20, 1))
    assert kvmem.diagnose(sound, keys).status == "healthy" and kvmem.diagnose(stuck, keys).codes == ["single_slot"]
    assert kvmem.diagnose(scores=stuck @ keys.mT).status == "inconclusive"
    assert kvmem.diagnose(scores=stuck @ keys.mT, per_example=True).codes == ["single_slot"]


@pytest.mark.parametrize("scale", [0.03, 1, 100])
def test_the_scale_of_distances_is_no_fault(scale):
    codes = scale * torch.randn(64, 8)
    latents = codes[torch.randint(64, (2000,))] + 0.1 * scale * torch.randn(2000, 8)
    scores = -torch.cdist(latents, codes).square()
    assert (
        kvmem.diagnose(latents, codes, distance=True).status
        == kvmem.diagnose(scores=scores, top_k=1).status
        == "healthy"
    )
    assert kvmem.diagnose(scores=scores).status != "faulty"
    codes[4:] += 100 * scale
    assert kvmem.diagnose(latents, codes, distance=True).codes == ["dead_slots"]
    assert kvmem.diagnose(scores=-torch.cdist(latents, codes).square(), top_k=1).codes == ["dead_slots"]


def test_product_keys_pick_what_the_full_table_would():
    halves = torch.randn(500, 2, 16)
    table = (halves[:, 0, :, None] + halves[:, 1, None, :]).flatten(1)
    assert torch.equal(product_choices(halves, 4), table.topk(4).indices)
    assert kvmem.diagnose(scores=halves, top_k=4, product=True).status == "healthy"
    assert kvmem.diagnose(scores=halves + 9 * (torch.arange(16) < 4), top_k=4, product=True).codes == ["dead_slots"]


def test_input_of_another_form_is_named():
    scores = torch.randn(8, 100, 6)
    assert "weights=" in str(kvmem.diagnose(scores=scores.softmax(-1)))
    for named, form in [
        ("scores=", {"weights": scores}),
        ("last axis", {"weights": scores.softmax(1)}),
        ("slots", {"choices": scores.argmax(-1)}),
        ("slot numbers", {"choices": scores, "slots": 6}),
    ]:
        with pytest.raises(ValueError, match=named):
            kvmem.diagnose(**form)


def test_a_million_slots_need_little_memory():
    queries, keys = 3 * torch.randn(200, 16), torch.randn(10**6, 16)
    with measured() as before:
        pass
    with measured() as cost:
        report = kvmem.diagnose(queries, keys, keys, torch.arange(200) % 4)
    assert "dead_slots" not in report.codes and cost.peak_mb - before.peak_mb < 700


@pytest.mark.parametrize(
    ("name", "settings", "remedy", "rate", "steps"),
    [
        ("Codebook", {"slots": 256}, {"restart": True}, 7e-4, 150),
        ("Router", {"slots": 32}, {"balance": 0.1}, 0.02, 120),
        ("ProductKeys", {"slots": 256, "normalise": False}, {"normalise": True}, 0.05, 250),
    ],
)
def test_other_libraries_memories_are_flagged_until_remedied(name, settings, remedy, rate, steps):
    benchmark = definitions("diagnose-benchmark")
    kind = getattr(benchmark, name, None) or getattr(benchmark.CASES, name)
    broken, remedied = (
        benchmark.CASES.train(lambda own=own: kind(**own), rate, steps, 7) for own in (settings, settings | remedy)
    )
    assert "dead_slots" in broken[1].report().codes and not remedied[1].report().findings
    assert remedied[3] < broken[3]


def test_a_few_slots_cannot_hide_behind_a_trickle_to_the_rest():
    assert kvmem.diagnose(scores=torch.randn(4000, 64) + 20 * (torch.arange(64) < 4), top_k=8).codes == ["single_slot"]
    picks = torch.where(torch.rand(20_000) < 0.95, torch.randint(2, (20_000,)), torch.randint(256, (20_000,)))
    assert kvmem.diagnose(choices=picks, slots=256).codes == ["dead_slots"]
    assert kvmem.diagnose(choices=torch.randint(1024, (1024,)), slots=8192).status == "inconclusive"
    assert kvmem.diagnose(scores=torch.zeros(16, 48, 48).masked_fill(~CAUSAL, -100)).status != "healthy"


def test_a_quantisers_heads_are_judged_apart():
    from vector_quantize_pytorch import VectorQuantize

    quantiser = VectorQuantize(8, 64, heads=2, codebook_dim=4, separate_codebook_per_head=True).eval()
    quantiser._codebook.embed.normal_(std=0.5)[0, 4:] = 100
    with torch.no_grad(), kvmem.watch(quantiser) as watcher:
        quantiser(torch.randn(1, 2000, 8))
    assert [head.codes for head in watcher.report().heads] == [["dead_slots"], []]


def test_queries_on_a_line_leave_an_example_two_slots():
    queries = 3 * torch.randn(32, 20, 1) * torch.randn(16)
    assert kvmem.diagnose(queries, torch.randn(32, 6, 16)).codes == ["dead_slots"]
