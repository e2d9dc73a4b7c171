import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvmem
from kvmem.memory.addressing import dot_scores
from kvmem.studies.borrowing import definitions


@given(st.integers(0, 999), st.integers(2, 16))
def test_a_read_finds_the_slot_that_its_state_was_written_to(seed, count):
    torch.manual_seed(seed)
    memory, states, written = kvmem.ContextMemory(64), torch.randn(count, 64), []
    memory.on_write.register_forward_hook(lambda _, __, slot: written.append(slot.item()))
    memory.write(states)
    noisy = states + 0.3 * torch.randn_like(states)
    assert len(set(written)) == count
    assert dot_scores(*memory.address(noisy)).argmax(-1).tolist() == written
    torch.testing.assert_close(memory.read(noisy), states, rtol=0, atol=0.1)


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize(("count", "copies"), [(1, 1), (2, 1), (16, 1), (6, 20)])
def test_writes_alone_centre_states_that_look_alike(offset, count, copies):
    torch.manual_seed(count)
    memory, states = kvmem.ContextMemory(64), offset * torch.randn(64) + torch.randn(count, 64)
    for state in states.repeat_interleave(copies, 0):
        memory.write(state + 0.1 * torch.randn(64))
    assert (memory.read(states) - states).square().mean() < 0.03


@given(st.integers(0, 999))
def test_banks_are_independent_memories(seed):
    made, states = [], torch.randn(3, 30, 8, generator=torch.Generator().manual_seed(seed))
    for banks in (3, None):
        torch.manual_seed(seed)
        made.append(kvmem.ContextMemory(8, 16, 4, banks=banks))
        made[-1].observe(torch.zeros(8))  # the centre is the one thing that banks share
        made[-1].write(states if banks else states[1])
        made[-1].consolidate()
    torch.testing.assert_close(made[0].read(states[:, 0])[1], made[1].read(states[1, 0]))


def test_sleep_merges_duplicates_and_frees_their_slots():
    memory, (one, other, new) = kvmem.ContextMemory(3, num_slots=3), torch.eye(3)
    twin = 0.55 * one - 0.835 * new  # too far to share a slot when written, near enough to merge
    memory.observe(torch.zeros(3))
    memory.write(torch.stack([one, twin, other]))
    assert (memory.consolidate(), memory.consolidate()) == (1, 0)
    memory.write(new)
    winners = dot_scores(*memory.address(torch.stack([one, twin, other, new]))).argmax(-1).tolist()
    assert winners[0] == winners[1] and len(set(winners)) == 3


def test_the_drafted_write_blends_a_gate_into_the_worst_slot():
    memory, state = kvmem.ContextMemory(64, design=kvmem.DRAFTED), torch.randn(5, 64)
    expected = memory.memory.detach().clone()
    worst = (memory.query_proj(state) @ expected.T).mean(0).argmin()
    expected[worst] = 0.9 * expected[worst] + 0.1 * memory.write_gate(state).mean(0)
    memory.write(state)
    torch.testing.assert_close(memory.memory.detach(), expected)


@pytest.mark.parametrize("state", [torch.zeros(63), torch.full((64,), torch.nan)])
def test_a_bad_state_is_refused_and_nothing_is_written(state):
    memory = kvmem.ContextMemory(64)
    with pytest.raises(ValueError, match="state"):
        memory.write(state)
    assert not memory.mass.any()


def test_regularisers_are_zero_when_spread_out_and_large_when_collapsed():
    orthogonality_loss = definitions("418d").orthogonality_loss
    utilisation_loss = definitions("anti-collapse").utilisation_loss
    assert utilisation_loss(torch.eye(4)) == 0 and orthogonality_loss(torch.eye(4)) == 0
    assert utilisation_loss(torch.eye(4)[[0, 0]]).item() == pytest.approx(torch.tensor(4.0).log().item())
    assert orthogonality_loss(torch.ones(4, 3)).item() == pytest.approx(1)


def error(memory, states):
    """1 is guessing the mean state."""
    states = states.float()
    return (memory.read(states).float() - states).square().sum() / (states - states.mean(0)).square().sum()


@given(
    seed=st.integers(0, 999),
    width=st.sampled_from([12, 64, 129, 768]),
    count=st.integers(2, 24),
    spare=st.sampled_from([0, 1, 8, 100]),
    repeats=st.sampled_from([0, 300]),
    noise=st.sampled_from([0, 0.01, 0.3]),
    order=st.sampled_from(["repeats last", "repeats first", "shuffled"]),
)
def test_states_that_fit_are_kept_at_any_width_and_in_any_order(seed, width, count, spare, repeats, noise, order):
    torch.manual_seed(seed)
    states = torch.randn(count, width) + 5 * torch.randn(width)
    written = torch.cat([states, states[0] + noise * torch.randn(repeats, width)])
    orders = {"repeats last": written, "repeats first": written.flip(0)}
    memory = kvmem.ContextMemory(width, num_slots=count + spare)
    memory.write(orders.get(order, written[torch.randperm(len(written))]))
    assert error(memory, states) < 0.05


def test_rough_copies_merge_to_make_room():
    memory, states = kvmem.ContextMemory(64, num_slots=8), torch.randn(8, 64)
    memory.write(torch.cat([states[:1], states[1] + 0.1 * torch.randn(7, 64), states[2:]]))
    assert error(memory, states) < 0.01


def test_a_faded_state_is_not_given_up_for_a_rough_copy():
    memory, states = kvmem.ContextMemory(64, num_slots=200), torch.randn(8, 64)
    memory.write(torch.cat([states, states[0] + 0.3 * torch.randn(300, 64)]))
    assert error(memory, states) < 0.05


def test_a_repeated_state_keeps_to_its_slot():
    memory, states = kvmem.ContextMemory(64), torch.randn(8, 64)
    memory.write(torch.cat([states, states[0] + 0.01 * torch.randn(300, 64)]))
    assert (memory.mass > 0).sum() == 8


@pytest.mark.parametrize(("count", "slots"), [(16, 16_000), (1000, 1000)])
def test_many_slots_blur_nothing(count, slots):
    memory, states = kvmem.ContextMemory(64, num_slots=slots), torch.randn(count, 64)
    memory.write(states)
    assert error(memory, states) < 1e-3
    memory.observe(states)  # reads then go by cosine alone
    assert error(memory, states) < 1e-3


@pytest.mark.parametrize(
    "make",
    [
        lambda states: states * torch.tensor([100.0, *[1] * 7])[:, None],
        lambda states: states[:, :3] @ torch.randn(3, 64),
        lambda states: torch.cat([states, 2 * states]),
        lambda states: states[:, :1],
    ],
    ids=["one is huge", "low rank", "doubles", "one number"],
)
def test_states_that_a_cosine_cannot_tell_apart_are_kept(make):
    states = make(torch.randn(8, 64))
    memory = kvmem.ContextMemory(states.shape[1])
    memory.write(states)
    assert ((memory.read(states) - states).norm(dim=-1) < 0.05 * states.norm(dim=-1)).all()


def test_stored_states_stay_put_while_the_centre_settles_and_then_follow_drift():
    memory, states = kvmem.ContextMemory(64), torch.randn(8, 64)
    for state in states:
        memory.observe(state)
        memory.write(state)
    assert error(memory, states) < 1e-2
    for drift in [0] * 300 + [3] * 300:
        memory.observe(states + drift)
    assert error(memory, states + 3) < 0.05
    memory.clear()
    assert memory.read(states).abs().max() < 0.1


def test_observing_refuses_what_would_spoil_the_centre_and_its_first_call_moves_nothing():
    memory, states = kvmem.ContextMemory(64), 3 + torch.randn(8, 64)
    memory.write(states)
    memory.observe(torch.zeros(0, 64))
    for bad in (torch.full((64,), torch.nan), torch.zeros(2, 32)):
        with pytest.raises(ValueError, match="state"):
            memory.observe(bad)
    memory.observe(states)
    assert error(memory, states) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_float_types(dtype):
    states = torch.randn(16, 64).to(dtype)
    for memory in (kvmem.ContextMemory(64), kvmem.ContextMemory(64).to(dtype)):
        memory.write(states[0])
        assert memory.read(states[0]).isfinite().all()
        memory.write(states)
        assert error(memory, states) < 1e-3


@pytest.mark.parametrize("which", [None, 1, [1], torch.tensor([False, True])])
def test_a_cleared_bank_holds_no_trace_and_the_others_are_whole(which):
    memory, states = kvmem.ContextMemory(64, banks=2), torch.randn(2, 4, 64) + 20 * torch.randn(2, 1, 64)
    fresh = memory.read(states)
    memory.write(states)
    memory.clear(which)
    torch.testing.assert_close(memory.read(states)[1], fresh[1])
    torch.testing.assert_close(memory.read(states)[0], fresh[0] if which is None else states[0], atol=0.01, rtol=0)


def test_a_mask_of_integers_is_not_taken_for_indices():
    with pytest.raises(ValueError, match="bool"):
        kvmem.ContextMemory(4, banks=3).clear(torch.tensor([1, 0, 1]))


def test_consolidation_stops_once_there_is_room():
    memory = kvmem.ContextMemory(8, num_slots=6, design=kvmem.MemoryDesign(novelty=0.99))
    memory.observe(torch.zeros(8))
    memory.write(1 + torch.eye(8)[:6])
    assert (memory.consolidate(room=2), memory.consolidate(room=2), memory.consolidate()) == (2, 0, 3)


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(4, 400), st.sampled_from([8, 32]), st.sampled_from([0, 50]))
def test_a_batch_is_written_as_its_states_would_be_one_by_one(seed, slots, cue_dim, offset):
    torch.manual_seed(seed)
    together, states = kvmem.ContextMemory(32, num_slots=slots, cue_dim=cue_dim), offset + torch.randn(300, 32)
    states[seed % 300] = states[0]
    apart, seen = copy.deepcopy(together), ([], [])
    for memory, own in zip((together, apart), seen, strict=True):
        memory.on_write.register_forward_hook(lambda _, given, __, own=own: own.append(given))
    together.write(states[:7])
    together.write(states[7:])
    for state in states:
        apart.write(state)
    torch.testing.assert_close(together.state_dict(), apart.state_dict(), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-4)


def test_an_array_is_refused_by_name():
    context, learnt, states = kvmem.ContextMemory(4), kvmem.LearntMemory(4, 4), torch.ones(2, 4).numpy()
    for call in (context.write, context.read, context.observe, learnt.step):
        with pytest.raises(TypeError, match="must be a torch tensor"):
            call(states)
