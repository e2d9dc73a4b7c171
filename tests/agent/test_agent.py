import copy
from functools import partial

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import kvmem
from kvmem.agent.testbed import Trainer, build_agent, cue_reads, held_out_states, measure, random_walk
from kvmem.agent.worlds import CuedWorld, HazardWorld, make_worlds
from kvmem.studies.borrowing import definitions

comparison = definitions("418d")
SMALL = {"predictor_hidden": 16, "predictor_layers": 1, "horizon": 2}


@pytest.mark.parametrize("world", [HazardWorld(), HazardWorld(5, 0.04), CuedWorld()])
def test_worlds_keep_the_gymnasium_contract(world):
    check_env(world, skip_render_check=True)
    assert world.reset(seed=1)[0] in world.observation_space


def test_a_random_walker_lasts_as_long_as_in_the_original():
    lengths = [np.mean([len(list(random_walk(world, seed))) for seed in range(60)]) for world in make_worlds()]
    assert lengths == pytest.approx([32, 14], rel=0.15)


def test_the_cued_world_hides_its_meanings_and_draws_them_anew():
    plain, told = CuedWorld(), CuedWorld(oracle=True)
    meanings = set()
    for seed in range(20):
        seen, shown = plain.reset(seed=seed)[0]["world"], told.reset(seed=seed)[0]["world"]
        assert (seen[:-2] == shown[:-2]).all() and not seen[-2:].any() and shown[-2:].argmax() == told.hurts[0]
        meanings.add(tuple(dict(sorted(zip(plain.schedule, plain.hurts, strict=True))).values()))
    assert len(meanings) > 10


@pytest.mark.parametrize(("arm", "settings"), comparison.ARMS.items())
def test_every_arm_trains_repeatably_and_probing_leaves_it_alone(arm, settings):
    settings = comparison.Arm(**settings)
    loss = partial(comparison.loss, p0_episodes=1, orthogonality=settings.orthogonality)
    results = []
    for probing in (False, True):
        worlds = make_worlds()
        agent = build_agent(worlds[0], 3, design=settings.design, sd016_writepath_mode=settings.mode, **SMALL)
        trainer = Trainer(agent, loss, 3)
        comparison.live_until(trainer, worlds, 1)
        if probing:
            measure(agent, held_out_states(agent, worlds, 3, 64))
        with kvmem.watch(agent.context_memory, every=5 * probing):
            comparison.live_until(trainer, worlds, 3)
        results.append(measure(agent, held_out_states(agent, worlds, 3, 64)))
    assert results[0] == results[1] and np.isfinite(list(results[0].values())).all()


@pytest.mark.parametrize("tied", [True, False])
def test_the_predictors_learning_reaches_the_memory_only_when_untied(tied):
    worlds, design = make_worlds(), kvmem.MemoryDesign(tied=tied)
    agent = build_agent(worlds[0], 0, design=design, sd016_writepath_mode="both", **SMALL)
    learning = Trainer(agent, partial(comparison.loss, p0_episodes=1), 0)
    frozen = copy.deepcopy(learning)
    frozen.agent.predictor.forward = lambda window, read: window[:, 1:]
    results = []
    for trainer in (learning, frozen):
        trainer.agent.run_sws_schema_pass()
        comparison.live_until(trainer, worlds, 3)
        results.append(measure(trainer.agent, held_out_states(trainer.agent, worlds, 0, 64)))
    assert (results[0] == results[1]) == tied


def test_the_first_state_gives_the_encoder_no_huge_gradient():
    agent = kvmem.Agent()
    agent.cue_outputs(agent.sense(HazardWorld().reset(seed=0)[0]))[0].sum().backward()
    assert 0 < agent.encoder.world[0].weight.grad.norm() < 100


@pytest.mark.parametrize("env", ["MiniGrid-LavaGapS7-v0", "CartPole-v1", "FrozenLake-v1"])
def test_the_agent_takes_other_environments(env):
    worlds = make_worlds(env)
    agent = build_agent(worlds[0], 0, sd016_writepath_mode="sense_only", **SMALL)
    comparison.live_until(Trainer(agent, comparison.loss, 0), worlds, 4)
    assert measure(agent, held_out_states(agent, worlds, 0, 256))["slots_used"] > 2


def test_continuous_actions_are_refused():
    with pytest.raises(ValueError, match="discrete actions"):
        make_worlds("Pendulum-v1")


def test_the_drafted_design_is_diagnosed_and_the_repaired_one_is_healthy():
    codes = {}
    for name, design in [("drafted", kvmem.DRAFTED), ("repaired", kvmem.MemoryDesign())]:
        worlds = make_worlds()
        agent = build_agent(worlds[0], 5, design=design, sd016_writepath_mode="sense_only", **SMALL)
        with kvmem.watch(agent.context_memory) as watcher:
            comparison.live_until(Trainer(agent, comparison.loss, 5), worlds, 12)
        watcher.check(0, **cue_reads(agent, held_out_states(agent, worlds, 5, 256)))
        codes[name] = watcher.report().codes
    assert {"constant_payload", "constant_queries"} <= set(codes["drafted"]) and not codes["repaired"]
