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
    before = table.weight.detach().clone()
    assert kvmem.lesion(table, table, ids, ids, values=table.weight).codes == ["leaks"]
    assert torch.equal(table.weight, before)
    with pytest.raises(ValueError, match="values"):
        kvmem.lesion(table, table, ids)
    with pytest.raises(ValueError, match="dropout"):
        kvmem.lesion(table, lambda batch: table(batch) + torch.rand(1), ids, values=table.weight)


def test_an_overflowed_step_is_reported_without_ending_the_run():
    router = nn.Linear(8, 4).requires_grad_(False)
    with kvmem.watch(router, scores=router) as watcher:
        router(torch.full((200, 8), torch.nan))
    assert watcher.report().status == "inconclusive" and "NaN" in str(watcher.report())
