import copy
import io
import itertools

import pytest
import torch
from torch import nn

import kvmem


@pytest.mark.parametrize(
    ("codes", "rule"),
    [
        (["no_writes"], None),
        (["constant_payload"], lambda step, state: (state.argmax(), (0.01 * state).sigmoid())),
        (["write_lock"], lambda step, state: (3, state)),
        (["round_robin"], lambda step, state: (step % 8, state)),
        (["round_robin"], lambda step, state: (step % 150, state)),
        ([], lambda step, state: (state.argmax(), state)),
        ([], lambda step, state: (step // 25, state)),  # slow states stay in a slot
    ],
)
def test_write_faults(codes, rule):
    with kvmem.watch(nn.Module(), writes=True) as watcher:
        for step, state in enumerate(torch.randn(200, 8) if rule else []):
            watcher.record_write(*rule(step, state))
    assert watcher.report().codes == codes


def test_dead_parameters_and_loss_terms_are_named_and_hooks_are_removed():
    module = nn.ModuleDict({"used": nn.Linear(4, 4), "detached": nn.Linear(4, 4), "frozen": nn.Linear(4, 4)})
    module.frozen.requires_grad_(False)
    with kvmem.watch(module, scores=module.used) as watcher:
        inputs = 20 * torch.randn(200, 4)
        watcher.record_loss("penalty", module.detached(inputs).detach().sum())
        module.used(inputs).sum().backward()
    (finding,) = watcher.report().findings
    assert finding.code == "dead_gradient" and "penalty, detached.weight, detached.bias:" in finding.evidence
    assert not module.used._forward_hooks and not module.detached.weight._backward_hooks


@pytest.mark.parametrize("stop", [False, True])
def test_a_collapse_is_dated_and_can_stop_the_run(stop):
    router = nn.Linear(8, 4)
    with kvmem.watch(router, scores=router, every=1, stop_on_collapse=stop) as watcher:
        for step in range(1, 11):
            router.bias.data[0] = 100 * (step == 2 or step >= 5)  # a single bad check is no collapse
            router(10 * torch.randn(200, 8))
    assert (watcher.collapsed_at, watcher.stopped, step) == (5, stop, 6 if stop else 10)
    assert watcher.report().codes == ["single_slot"] and len(watcher.history) == step


def test_watching_changes_no_result_and_no_random_number():
    results = []
    for every in (0, 1):
        torch.manual_seed(0)
        memory = kvmem.ExplicitKVMemory(16, readout_init_std=0.02)
        optimiser = torch.optim.SGD(memory.parameters(), 1)
        with kvmem.watch(memory if every else nn.Module(), every=every) as watcher:
            for _ in range(3):
                memory(torch.randn(3000, 16)).square().sum().backward()
                optimiser.step()
        results.append(torch.cat([memory.keys.flatten(), torch.rand(1)]))
    assert torch.equal(*results) and len(watcher.history) == 3


def test_a_watcher_that_saw_nothing_is_inconclusive():
    with kvmem.watch(kvmem.ExplicitKVMemory(16)) as watcher:
        pass
    assert watcher.report().status == "inconclusive"


@pytest.mark.parametrize(("gain", "gated", "codes"), [(0, True, ["bypassed"]), (50, False, ["leaks"]), (50, True, [])])
def test_lesions_on_our_memory(gain, gated, codes):
    memory, known, unknown = kvmem.ContextMemory(32), torch.randn(16, 32), 0.1 * torch.randn(16, 32)
    memory.write(known)

    def consumer(batch):
        return batch + gain * memory.read(batch) * (batch.norm(dim=-1, keepdim=True) > 2 * gated)

    assert kvmem.lesion(memory, consumer, known, unknown).codes == codes


def test_a_lesion_of_another_module_restores_its_values():
    table, ids = nn.Embedding(10, 4), torch.arange(10)
    before, calls = table.weight.detach().clone(), itertools.count()
    assert kvmem.lesion(table, table, ids, ids, values=table.weight).codes == ["leaks"]
    assert torch.equal(table.weight, before)
    with pytest.raises(ValueError, match="differs between two calls"):
        kvmem.lesion(table, lambda batch: table(batch) + next(calls), ids, values=table.weight)


def test_keys_that_are_also_values_are_not_bypassed_and_a_copy_is_inconclusive():
    hopfield = nn.Module()
    hopfield.patterns = patterns = torch.randn(32, 64).sign()

    def recall(cues):
        return (cues @ patterns.T).softmax(-1) @ patterns

    assert kvmem.lesion(hopfield, recall, patterns + 0.3, values=patterns).status == "healthy"
    assert kvmem.lesion(hopfield, lambda cues: cues, patterns + 0.3, values=patterns).codes == ["bypassed"]
    report = kvmem.lesion(hopfield, recall, patterns + 0.3, values=patterns.clone())
    assert report.status == "inconclusive" and "copy" in str(report)


@pytest.mark.parametrize(("gain", "codes"), [(1, []), (1e-6, ["bypassed"])])
def test_a_memory_of_activations_is_lesioned_at_its_output_even_if_it_samples(gain, codes):
    layer = nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)
    assert kvmem.lesion(layer, lambda x: x + gain * layer(x, x, x)[0], torch.randn(16, 5, 8)).codes == codes


def test_an_output_that_is_constant_but_for_noise_is_bypassed():
    table = nn.Embedding(10, 4).double()
    report = kvmem.lesion(table, lambda ids: 1 + 1e-8 * table(ids), torch.arange(10), values=table.weight)
    assert report.codes == ["bypassed"]


def watched(steps, is_collapsed, batch=32, **options):
    with kvmem.watch(nn.Module(), **options) as watcher:
        for step in range(1, steps + 1):
            watcher.record(scores=3 * torch.randn(batch, 8) + 100 * is_collapsed(step) * torch.eye(8)[0])
    return watcher


@pytest.mark.parametrize(("steps", "batch"), [(3, 200), (490, 32), (1337, 1)])
def test_the_end_of_a_run_of_any_length_is_judged(steps, batch):
    assert watched(steps, lambda step: step > 0.8 * steps, batch).report().codes == ["single_slot"]


@pytest.mark.parametrize(
    ("is_collapsed", "status"),
    [
        (lambda step: step < 300, "healthy"),
        (lambda step: 300 < step < 600, "inconclusive"),
        (lambda step: step // 100 % 2 == 0, "faulty"),
    ],
)
def test_a_fault_that_came_and_went_is_remembered(is_collapsed, status):
    report = watched(1000 - 1, is_collapsed).report()
    assert report.status == status and "single_slot" in str(report)


def test_a_short_collapse_at_the_start_does_not_stop_the_run_but_a_lasting_one_does():
    assert not watched(300, lambda step: step < 60, stop_on_collapse=True).stopped
    watcher = watched(1000, lambda step: step > 200, stop_on_collapse=True)
    assert watcher.stopped and 200 < watcher.collapsed_at < 250 and watcher.first_stop == watcher.n_reads < 400


def test_nan_is_a_finding_in_weights_reads_and_payloads():
    router = nn.Linear(8, 4).requires_grad_(False)
    with kvmem.watch(router, scores=router) as weights, kvmem.watch(nn.Module()) as reads:
        for step in range(50):
            router.weight[0, 0] += torch.nan if step == 10 else 0
            reads.record(scores=router(10 * torch.randn(32, 8)))
    with kvmem.watch(nn.Module()) as writes:
        for step, state in enumerate(torch.randn(400, 8)):
            writes.record_write(state.argmax(), state * (torch.nan if step == 3 else 1))
    assert [each.report().codes for each in (weights, reads, writes)] == [["not_finite"]] * 3


def test_nothing_raises_inside_the_loop(caplog):
    with kvmem.watch(nn.Module(), every=1) as growing, kvmem.watch(nn.Module()) as wrong:
        for slots in range(1, 40):
            growing.record(scores=3 * torch.randn(100, slots))
            growing.record_write(torch.randint(slots, ()), torch.randn(slots))
            wrong.record(scores="text")
    assert growing.history[-1]["slots"] == 39 and not growing.report().findings
    assert wrong.report().status == "inconclusive" and "must be a tensor" in caplog.text


def test_the_temperature_really_used_counts():
    for temperature, codes in [(0.002, []), (1.0, ["flat_scores"])]:
        memory = kvmem.ExplicitKVMemory(32, 16, temperature=temperature)
        with torch.no_grad(), kvmem.watch(memory) as watcher:
            memory(torch.randn(512, 32))
        assert watcher.report().codes == codes


def test_record_takes_heads_and_padding_across_steps():
    with kvmem.watch(nn.Module(), heads=1) as heads, kvmem.watch(nn.Module()) as padded:
        for length in range(20, 40):
            heads.record(scores=3 * torch.randn(2, 4, length, 16) * torch.tensor([1, 0, 0, 0])[:, None, None])
            real = torch.rand(8, length) < 0.08
            padded.record(scores=torch.where(real[..., None], torch.randn(8, length, 8), torch.eye(8)[0]), mask=real)
    assert [head.status for head in heads.report().heads] == ["healthy", "faulty", "faulty", "faulty"]
    assert padded.report().status == "healthy"


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_attention_layer_is_judged_by_its_weights_without_changing_the_run(batch_first):
    outputs = []
    for is_watched in (False, True):
        torch.manual_seed(0)
        layer, bank = nn.MultiheadAttention(32, 4, dropout=0.1, batch_first=batch_first), torch.randn(16, 1, 32)
        layer.in_proj_weight.data[:8], bank = 0, bank.expand(16, 24, 32).transpose(0, int(batch_first))
        with torch.no_grad(), kvmem.watch(nn.Module(), scores=layer if is_watched else None) as watcher:
            for _ in range(3):
                output = layer(5 * torch.randn(24, 24, 32), bank, bank, need_weights=False)[0]
        outputs.append(output)
    assert torch.equal(*outputs) and [head.codes for head in watcher.report().heads] == [["flat_scores"], [], [], []]


def test_a_large_codebook_gets_enough_reads_and_a_growing_memory_a_verdict():
    with kvmem.watch(nn.Module(), slots=8192) as large, kvmem.watch(nn.Module()) as growing:
        for step in range(300):
            large.record(choices=torch.randint(1024, (64,)))
            growing.record(scores=0.01 * torch.randn(1, 4 + step))
    assert large.report().codes == ["dead_slots"] and growing.report().codes == ["flat_scores"]


def test_the_last_steps_and_one_step_of_nan_are_not_missed():
    assert watched(1000, lambda step: step > 994).report().codes == ["single_slot"]
    assert watched(100, lambda step: torch.nan if step == 55 else 0).report().status == "inconclusive"


def test_a_watched_module_can_be_saved_and_copied():
    layer = nn.MultiheadAttention(8, 2)
    with kvmem.watch(layer) as watcher:
        torch.save(layer, io.BytesIO())
        copy.deepcopy(layer)(*torch.randn(3, 4, 8))
    assert watcher.n_reads == 0


def test_a_lesion_that_cannot_show_anything_is_inconclusive():
    layer, inputs = nn.Linear(8, 8), torch.randn(64, 8)
    for output in (lambda batch: layer(batch).square().mean(), layer.forward):
        assert kvmem.lesion(layer, output, inputs).status == "inconclusive"
