"""The contracts of the agent's memory specification."""

import math
from dataclasses import replace

import pytest
import torch

import kvmem
from kvmem.agent.agent import WRITE_MODES
from kvmem.agent.testbed import Trainer, build_agent, random_walk
from kvmem.agent.worlds import make_worlds
from kvmem.diagnosis.metrics import entropy, pair_cosine
from kvmem.studies.borrowing import definitions

DESIGNS = pytest.mark.parametrize("design", [kvmem.DRAFTED, kvmem.MemoryDesign()], ids=["drafted", "repaired"])


def smoke_check(seed, **config):
    torch.manual_seed(seed)
    agent, seen = kvmem.Agent(kvmem.AgentConfig(**config)), []
    agent.context_memory.on_scores.register_forward_hook(lambda _, arguments, __: seen.extend(arguments))
    agent.cue_context(torch.randn(16, 64))
    scores, _, keys = seen
    return entropy(scores.softmax(-1)).mean() < 2.5 and pair_cosine(keys) < 0.95


@pytest.mark.parametrize("seed", range(10))
def test_the_smoke_check_passes_by_default_and_fails_as_drafted(seed):
    assert smoke_check(seed)
    assert not smoke_check(seed, design=kvmem.DRAFTED)


def test_the_key_bias_forms_differ_in_parameters_but_not_in_reads():
    memories, states = {}, torch.randn(16, 64, dtype=torch.float64)
    for form in ("none", "zeroed", "default"):
        torch.manual_seed(1)
        memories[form] = kvmem.ContextMemory(64, design=replace(kvmem.DRAFTED, key_bias=form)).double()
        torch.testing.assert_close(memories[form].read(states), memories["none"].read(states), rtol=0, atol=1e-14)
    assert kvmem.ContextMemory(64).key_proj.bias is None and memories["none"].key_proj.bias is None
    assert not memories["zeroed"].key_proj.bias.any() and memories["default"].key_proj.bias.all()
    weights = memories["none"].attend(*memories["none"].address(states))
    assert entropy(weights).mean().item() == pytest.approx(math.log(16), abs=1e-4)


def test_the_write_mode_is_validated_and_off_by_default():
    assert kvmem.AgentConfig().sd016_writepath_mode == "off"
    with pytest.raises(ValueError, match="sd016_writepath_mode.*sense_only"):
        kvmem.AgentConfig(sd016_writepath_mode="always")


@DESIGNS
@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("mode", WRITE_MODES)
def test_each_hook_writes_only_in_its_modes_and_only_awake(mode, offline, design):
    world = make_worlds()[0]
    agent = build_agent(world, 0, sd016_writepath_mode=mode, design=design)
    for observation, _ in list(random_walk(world, 0))[:10]:
        agent.sense(observation)
    agent.offline = offline

    def writes(call):
        before = agent.context_memory.memory.detach().clone()
        with kvmem.watch(agent.context_memory) as watcher:
            call()
        assert torch.equal(before, agent.context_memory.memory) == (watcher.n_writes == 0)
        return watcher.n_writes

    assert writes(lambda: agent.sense(observation)) == (mode in ("sense_only", "both") and not offline)
    assert writes(lambda: agent.compute_e1_prediction_loss().backward()) == (
        mode in ("train_only", "both") and not offline
    )
    assert writes(agent.run_sws_schema_pass) == 8
    assert agent.offline == offline


def test_b1_writes_after_the_prediction_and_before_the_optimiser_step():
    worlds, events = make_worlds(), []
    agent = build_agent(worlds[0], 0, sd016_writepath_mode="train_only")
    trainer = Trainer(agent, definitions("418d").loss, 0)
    agent.predictor.register_forward_hook(lambda *_: events.append("predict"))
    agent.context_memory.on_write.register_forward_hook(lambda *_: events.append("write"))
    trainer.optimiser.register_step_pre_hook(lambda *_: events.append("step"))
    trainer.live(worlds[0])
    assert events[1:] == ["predict", "write", "step"] * (trainer.ticks - 1)


def test_without_sd016_the_cue_path_reads_nothing():
    states = torch.randn(4, 64)
    assert not kvmem.Agent(kvmem.AgentConfig(sd016_enabled=False)).cue_context(states).any()
    assert kvmem.Agent().cue_context(states).std(0).min() > 0
