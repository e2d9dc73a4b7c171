"""Each loss, schedule and repair of the agent takes effect where it is wired in."""

from functools import partial

import pytest
import torch

import kvmem
from kvmem.agent.testbed import Trainer, build_agent
from kvmem.agent.worlds import CuedWorld, make_worlds
from kvmem.studies.borrowing import definitions

SMALL = {"predictor_hidden": 16, "predictor_layers": 1, "horizon": 2}


comparison = definitions("418d")


def trainer_for(**settings):
    agent = build_agent(make_worlds()[0], 0, design=kvmem.DRAFTED, **SMALL)
    return Trainer(agent, partial(comparison.loss, **settings), 0)


def test_each_loss_trains_its_own_head_from_its_own_phase():
    trainer = trainer_for(p0_episodes=1)
    heads = {name: getattr(trainer.agent, name) for name in ("predictor", "cue_terrain_proj", "cue_action_proj")}

    def trained():
        return [name for name, head in heads.items() if any(p.grad is not None for p in head.parameters())]

    trainer.live(make_worlds()[0])
    assert trained() == ["predictor", "cue_terrain_proj"]
    trainer.live(make_worlds()[0])
    assert trained() == list(heads)


def test_the_orthogonality_loss_pushes_slots_apart():
    overlaps = []
    for weight in (0, 1):
        trainer = trainer_for(orthogonality=weight)
        comparison.live_until(trainer, make_worlds(), 2)
        overlaps.append(comparison.orthogonality_loss(trainer.agent.context_memory.memory))
    assert overlaps[1] < overlaps[0] / 2


@pytest.mark.parametrize("sleeps", [False, True])
def test_the_testbed_changes_world_and_sleeps_on_schedule_and_only_when_asked(sleeps):
    trainer, worlds = trainer_for(), make_worlds()
    trainer.episodes = comparison.SLEEP_EVERY - 2
    comparison.live_until(trainer, worlds, comparison.SLEEP_EVERY - 1, sleeps)
    assert not trainer.agent.n_sleep_writes and [world._np_random is not None for world in worlds] == [False, True]
    comparison.live_until(trainer, worlds, comparison.SLEEP_EVERY + 1, sleeps)
    assert trainer.agent.n_sleep_writes == (8 if sleeps else 0) and worlds[0]._np_random is not None


@pytest.mark.parametrize(("consolidate", "slots", "held"), [(False, 2, 2), (True, 2, 1), (True, 16, 2)])
def test_sleep_consolidates_when_it_needs_room(consolidate, slots, held):
    agent = kvmem.Agent(kvmem.AgentConfig(design=kvmem.MemoryDesign(consolidate=consolidate), num_slots=slots))
    memory, (one, other) = agent.context_memory, torch.eye(64)[-2:]
    memory.observe(torch.zeros(64))
    memory.write(torch.stack([one, 0.55 * one + 0.835 * other]))  # apart when written, near enough to merge
    agent.run_sws_schema_pass()
    assert (memory.mass > 0).sum() == held


def test_sensing_moves_the_centre_even_when_nothing_is_written():
    agent = build_agent(world := CuedWorld(), 0, **SMALL)
    torch.testing.assert_close(agent.sense(world.reset(seed=0)[0])[0], agent.context_memory.centre)


@pytest.mark.parametrize(("fade", "is_freed"), [(0.99, True), (1.0, False)])
def test_a_slot_that_goes_unused_fades_and_is_taken_again(fade, is_freed):
    memory, (old, usual, new) = kvmem.ContextMemory(3, num_slots=2, design=kvmem.MemoryDesign(fade=fade)), torch.eye(3)
    memory.observe(torch.zeros(3))
    memory.write(torch.stack([old, *[usual] * 300, new]))
    assert torch.allclose(memory.read(new), new, atol=0.05) == is_freed
