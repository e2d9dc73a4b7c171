import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvmem
from kvmem.memory.learnt import BLOCK, FREQUENCIES, QUERY_GAIN


def made(slots=4, **options):
    memory = kvmem.LearntMemory(6, 5, slots, key_dim=4, value_dim=3, **options).double()
    torch.nn.init.normal_(memory.query.weight, std=3)
    return memory


def stepped(memory, inputs, starts=None):
    state, outputs, placed = memory.blank(len(inputs)), [], []
    for step in range(inputs.shape[1]):
        output, state = memory.step(inputs[:, step], state if starts is None else memory.reset(state, starts[:, step]))
        outputs.append(output)
        placed.append(state.placed)
    return torch.stack(outputs, 1), state, torch.stack(placed, 1)


def asking_for(memory, lag):
    """Set the read by time to point `lag` steps back, whatever the input."""
    cos, sin = (memory.frequencies * lag).cos(), (memory.frequencies * lag).sin()
    memory.query.weight.data.zero_()
    memory.query.bias.data[-4 * FREQUENCIES :] = torch.cat([cos, sin, -sin, cos]) * 2 / QUERY_GAIN
    return memory


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([1, 7, 30, BLOCK + 3]), st.sampled_from([0, 0.1]))
def test_a_sequence_gives_the_outputs_and_gradients_of_its_steps(seed, slots, steps, ending):
    torch.manual_seed(seed)
    memory, inputs, starts = made(slots), torch.randn(2, steps, 6).double(), torch.rand(2, steps) < ending
    wanted, last, placed = stepped(memory, inputs, starts)
    gradients = torch.autograd.grad(wanted.square().sum(), list(memory.parameters()), materialize_grads=True)
    for known in (None, placed):
        outputs, state = memory(inputs, starts=starts, placed=known)
        torch.testing.assert_close(outputs, wanted)
        torch.testing.assert_close(vars(state), vars(last))
        torch.testing.assert_close(torch.autograd.grad(outputs.square().sum(), list(memory.parameters())), gradients)


def test_a_sequence_can_be_cut_anywhere_and_leaves_its_state_alone():
    memory, inputs = made(), torch.randn(3, 40, 6).double()
    head, state = memory(inputs[:, :17])
    before = copy.deepcopy(vars(state := state.detach()))
    torch.testing.assert_close(torch.cat([head, memory(inputs[:, 17:], state)[0]], 1), memory(inputs)[0])
    torch.testing.assert_close(memory.step(inputs[2:, 17], state[2].to("cpu"))[0], memory(inputs)[0][2:, 17])
    torch.testing.assert_close(vars(state), before, rtol=0, atol=0)


def test_a_reset_empties_one_episode_and_no_other():
    memory, inputs = made(), torch.randn(2, 40, 6).double()
    state = memory.reset(memory(100 * inputs[:, :20])[1], torch.tensor([True, False]))
    outputs = memory(inputs[:, 20:], state)[0]
    torch.testing.assert_close(outputs[0], memory(inputs[:1, 20:])[0][0])
    torch.testing.assert_close(outputs[1], memory(torch.cat([100 * inputs[1:, :20], inputs[1:, 20:]], 1))[0][0, 20:])


def test_nothing_merges_until_the_slots_are_full_and_then_only_what_is_alike():
    memory, (usual, rare) = asking_for(made(3), 1), torch.randn(2, 6).double()
    memory.key.weight.data, memory.key.bias.data = torch.eye(4, 6).double(), torch.zeros(4).double()
    usual[:4], rare[:4] = torch.eye(4)[:2]
    _, state, placed = stepped(memory, torch.stack([rare, *[usual] * 500])[None])
    assert placed[0, :3].tolist() == [[0, 1], [1, 1], [2, 1]] and not placed[0, 3:, 1].any()
    assert state.written[0, 0] == 0 and state.slots.shape[1] == 3
    assert memory.step(-usual[None], state)[1].placed.tolist() == [[0, 1]]  # what is novel replaces the weakest


def test_a_slot_that_is_about_to_be_read_is_spared():
    same = torch.ones(1, 9, 6).double()
    assert stepped(asking_for(made(8), 0), same)[2][0, -1, 0] == 0  # the stalest
    assert stepped(asking_for(made(8), 13), same)[2][0, -1, 0] > 3  # steps 9 to 16 will ask for times up to 3


def test_such_a_slot_is_neither_replaced_nor_merged_into_even_if_it_is_the_only_like_one():
    memory = asking_for(made(8, novelty=0.999), 13)
    memory.gate.weight.data.zero_()
    inputs = torch.randn(1, 9, 6).double()
    inputs[0, 8] = inputs[0, 0]
    slot, is_novel = stepped(memory, inputs)[2][0, -1]
    assert slot > 3 and is_novel


def test_the_read_by_time_recalls_with_either_sign():
    memory, inputs, reads = asking_for(made(8), 3), torch.randn(1, 8, 6).double(), []
    memory.on_read.register_forward_hook(lambda _, __, read: reads.append(read[0, 4:, 3:6]))
    memory(inputs)
    memory.query.bias.data *= -1
    memory(inputs)
    assert reads[0].abs().max() > 0.1
    torch.testing.assert_close(reads[1], -reads[0])


def test_a_slot_weighs_in_a_read_as_its_gate_does():
    memory, inputs = made(), torch.randn(1, 4, 6).double()
    for layer in (memory.query, memory.key):
        layer.weight.data.zero_()
    gates = memory.writes(inputs)[1][0, :3]
    torch.testing.assert_close(memory.scores(inputs)[0, 3, 0, :3].softmax(-1), gates / gates.sum())


def test_merged_writes_weigh_by_their_gates_and_fade():
    memory, inputs = made(1, novelty=-1.0), torch.randn(1, 3, 6).double()
    memory.log_fade.data.fill_(0.0)
    payloads, gates = memory.writes(inputs[0])
    weights, state = gates * torch.tensor([-2.0, -1, 0]).double().exp(), memory(inputs)[1]
    torch.testing.assert_close(state.slots[0, 0], weights @ payloads / weights.sum())
    torch.testing.assert_close(state.mass[0, 0], weights.sum())


def test_the_output_can_count():
    memory = kvmem.LearntMemory(6, 5)
    outputs = memory(torch.ones(1, 20, 6))[0][0]  # every softmax gives the one value back
    assert (outputs[2:] - outputs[1:-1]).norm(dim=-1).min() > 1e-3


def test_it_learns_to_recall_and_is_healthy_under_watch_diagnose_and_lesion():
    memory = kvmem.LearntMemory(8, 8, 8)
    optimiser = torch.optim.Adam(memory.parameters(), lr=0.03)
    with kvmem.watch(memory, every=10) as watcher:
        for _ in range(120):
            symbols = torch.randint(8, (16, 20))
            outputs = memory(inputs := torch.eye(8)[symbols])[0]
            loss = torch.nn.functional.cross_entropy(outputs[:, 5:].mT, symbols[:, :-5])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    assert loss < 0.2 and watcher.report().status == "healthy" and watcher.n_writes == 120 * 20
    assert kvmem.diagnose(scores=memory.scores(inputs)[:, 8:, 1]).status == "healthy"
    assert kvmem.lesion(memory, lambda batch: memory(batch)[0], inputs).status == "healthy"
    memory.output.weight.data[:, : -memory.widths[1]] = 0
    assert kvmem.lesion(memory, lambda batch: memory(batch)[0], inputs).codes == ["bypassed"]


def test_episodes_too_short_to_merge_leave_no_dead_gradient():
    memory = made(64)
    with kvmem.watch(memory) as watcher:
        memory(torch.randn(4, 40, 6).double())[0].square().mean().backward()
    assert "dead_gradient" not in watcher.report().codes


def test_a_ring_of_writes_is_no_fault_but_a_constant_input_is():
    memory = asking_for(made(8, novelty=2.0), 3)
    memory.gate.weight.data.zero_()
    for inputs, codes in [(torch.randn(1, 200, 6), []), (torch.ones(1, 200, 6), ["constant_payload"])]:
        with torch.no_grad(), kvmem.watch(memory) as watcher:
            stepped(memory, inputs.double())
        assert watcher.report().codes == codes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_and_autocast_keep_time_late_in_an_episode(dtype):
    memory, inputs = asking_for(made(8, novelty=2.0), 3).float(), torch.randn(2, 600, 6)
    memory.gate.weight.data.zero_()
    wanted = memory(inputs)[0]
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(memory(inputs)[0].float(), wanted, atol=0.05, rtol=0)
    torch.testing.assert_close(memory.to(dtype)(inputs.to(dtype))[0].float(), wanted, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda memory: memory(torch.zeros(2, 6)), r"\[batch, steps, 6\]"),
        (lambda memory: memory.step(torch.zeros(2, 7)), r"\[batch, 6\]"),
        (lambda memory: memory.step(torch.zeros(2, 6), memory.blank(3)), "3 episodes"),
        (lambda memory: memory.reset(memory.blank(3), [True]), "3 episodes"),
        (lambda memory: memory(torch.zeros(2, 3, 6), starts=torch.zeros(3, 2)), "starts"),
        (lambda memory: memory(torch.full((2, 3, 6), torch.nan)), "NaN"),
        (lambda _: kvmem.LearntMemory(6, 5, 0), "positive"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(kvmem.LearntMemory(6, 5))
