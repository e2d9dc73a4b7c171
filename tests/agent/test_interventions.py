"""Each loss, schedule and repair of the agent takes effect where it is wired in."""

import pytest
import torch
from kvmem.agent.policy import Lives
from kvmem.memory.regularisers import orthogonality_loss

import kvmem
from kvmem.agent.testbed import SLEEP_EVERY, Trainer, build_agent
from kvmem.agent.worlds import CuedWorld, make_worlds
from kvmem.memory.context import FREE_MASS

SMALL = {"predictor_hidden": 16, "predictor_layers": 1, "horizon": 2}


def trainer_for(design=kvmem.DRAFTED, **settings):
    worlds = make_worlds()
    return Trainer(build_agent(worlds[0], 0, design=design, **SMALL), worlds, 0, **settings)


def test_each_loss_trains_its_own_head_from_its_own_phase():
    trainer = trainer_for(p0_episodes=1)
    heads = {name: getattr(trainer.agent, name) for name in ("predictor", "cue_terrain_proj", "cue_action_proj")}

    def trained():
        return [name for name, head in heads.items() if any(p.grad is not None for p in head.parameters())]

    trainer.train(until=1)
    assert trained() == ["predictor", "cue_terrain_proj"]
    trainer.train(until=2)
    assert trained() == list(heads)


def test_the_orthogonality_loss_pushes_slots_apart():
    overlaps = []
    for weight in (0, 1):
        trainer = trainer_for(orthogonality=weight)
        trainer.train(until=2)
        overlaps.append(orthogonality_loss(trainer.agent.context_memory.memory))
    assert overlaps[1] < overlaps[0] / 2


@pytest.mark.parametrize("sleep", [False, True])
def test_the_testbed_sleeps_on_schedule_and_only_when_asked(sleep):
    trainer = trainer_for()
    trainer.episodes = SLEEP_EVERY - 2
    trainer.train(until=SLEEP_EVERY - 1, sleep=sleep)
    assert not trainer.agent.n_sleep_writes
    trainer.train(until=SLEEP_EVERY + 1, sleep=sleep)
    assert trainer.agent.n_sleep_writes == (8 if sleep else 0)


@pytest.mark.parametrize("sleep_every", [0, 20])
def test_a_life_sleeps_on_schedule_and_only_when_asked(sleep_every):
    agent = build_agent(CuedWorld(), 0, lives=2, **SMALL)
    ticks = len(Lives(agent, CuedWorld, 0, sleep_every).evaluate(0))
    assert agent.n_sleep_writes == (8 * (ticks // sleep_every) if sleep_every else 0)


@pytest.mark.parametrize("consolidate", [False, True])
def test_sleep_consolidates(consolidate):
    agent = kvmem.Agent(kvmem.AgentConfig(design=kvmem.MemoryDesign(consolidate=consolidate)))
    memory, (one, other) = agent.context_memory, torch.eye(64)[-2:]
    memory.observe(torch.zeros(64))
    memory.write(torch.stack([one, 0.55 * one + 0.835 * other]))  # apart when written, near enough to merge
    agent.run_sws_schema_pass()
    assert (memory.mass >= FREE_MASS).sum() == (1 if consolidate else 2)


def test_sensing_moves_the_centre_even_when_nothing_is_written():
    agent = build_agent(world := CuedWorld(), 0, **SMALL)
    torch.testing.assert_close(agent.sense(world.reset(seed=0)[0])[0], agent.context_memory.centre)


@pytest.mark.parametrize(("fade", "is_freed"), [(0.99, True), (1.0, False)])
def test_a_slot_that_goes_unused_fades_and_is_taken_again(fade, is_freed):
    memory, (old, usual, new) = kvmem.ContextMemory(3, num_slots=2, design=kvmem.MemoryDesign(fade=fade)), torch.eye(3)
    memory.observe(torch.zeros(3))
    memory.write(torch.stack([old, *[usual] * 300, new]))
    assert torch.allclose(memory.read(new), new, atol=0.05) == is_freed
