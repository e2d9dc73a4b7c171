"""The trainer that `memory-tasks` and `cued-world` share, and what those notebooks wire into it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kvmem.agent.episodes import SPAN, Lives
from kvmem.agent.learning import Schedule, advantages_of, evaluate, outcome, train
from kvmem.agent.policies import NoMemory, Policy
from kvmem.agent.worlds import make_env
from kvmem.diagnosis.lesions import scrambled
from kvmem.studies.borrowing import definitions

tasks, behaviour = definitions("memory-tasks"), definitions("cued-world")


class Countdown(gym.Env):
    """Pays 3 a step for a length drawn from `lengths`; odd ones terminate, and even ones are cut short."""

    observation_space = spaces.Dict(left=spaces.Box(0, 1e4, (1,)), mission=spaces.Text(5))

    def __init__(self, lengths=(3, 8, SPAN + 21, 2 * SPAN + 2), action_space=None):
        self.lengths, self.action_space = lengths, action_space or spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length = int(self.np_random.choice(self.lengths))
        return {"left": np.float32([self.left]), "mission": "go"}, {}

    def step(self, action):
        assert self.left > 0 and action in self.action_space
        self.left -= 1
        is_over, is_odd = self.left == 0, self.length % 2 == 1
        return {"left": np.float32([self.left]), "mission": "go"}, 3.0, is_over and is_odd, is_over and not is_odd, {}


gym.register("tests/Countdown-v0", Countdown)


@pytest.mark.parametrize("arm", tasks.ARMS)
def test_learning_sees_what_acting_did_in_episodes_of_any_length(arm):
    policy, lives = tasks.build(arm, "tests/Countdown-v0", 0, num_slots=4, count=6)
    for parameter in policy.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for _ in range(4):
        episodes = lives.play(policy)[torch.tensor([4, 0, 3, 5])]
        log_probs, values = policy(episodes.inputs, episodes.start, episodes.placed)
        taken = log_probs.gather(2, episodes.actions[..., None])[..., 0]
        torch.testing.assert_close(taken[episodes.live], episodes.log_probs[episodes.live], atol=1e-4, rtol=0)
        torch.testing.assert_close(values[episodes.live], episodes.values[episodes.live], atol=1e-4, rtol=0)


def test_each_life_ends_by_itself_and_only_then_is_its_memory_emptied():
    policy, lives = tasks.build("slots", "tests/Countdown-v0", 0, count=12)
    first = lives.play(policy)
    lengths = torch.tensor([env.unwrapped.length for env in lives.envs])
    assert first.live.sum(1).tolist() == lengths.clamp(max=SPAN).tolist() and len(lengths.unique()) == 4
    last_values = first.next_values[torch.arange(12), first.live.sum(1) - 1]
    assert (last_values == 0).tolist() == (lengths == 3).tolist()
    assert lives.play(policy).start.time.tolist() == (SPAN * (lengths > SPAN)).tolist()
    returns, _ = evaluate(policy, lives, 0)
    assert returns.tolist() == [3 * env.unwrapped.length for env in lives.envs]


def test_inputs_hold_the_last_action_and_reward_in_units_of_the_largest():
    policy, lives = tasks.build("none", "tests/Countdown-v0", 0, count=4)
    episodes = lives.play(policy)
    assert not episodes.inputs[:, 0, 1:].any()
    wanted = torch.cat([torch.eye(2)[episodes.actions[:, 0]], torch.ones(4, 1)], 1).log1p()
    torch.testing.assert_close(episodes.inputs[:, 1, 1:], wanted)


def test_advantages_stop_at_the_end_of_an_episode():
    lives = Lives(lambda: Countdown([3, 5]), 8, 0)
    episodes = lives.play(Policy(lives.width, 2, NoMemory()))
    episodes.values[:], episodes.next_values[:] = 0, 0
    advantages = advantages_of(episodes, Schedule(1, discount=0.5, trace=1), 3.0)
    assert advantages[episodes.live.sum(1).argmin()].tolist() == [1.75, 1.5, 1, 0, 0]


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(3)], ids=str)
def test_every_combination_of_discrete_actions_is_offered(space):
    lives = Lives(lambda: Countdown([4], space), 2, 0)
    lives.play(Policy(lives.width, len(lives.actions), NoMemory()))
    assert len({tuple(action) for action in lives.actions}) == {2: 6, 3: 8}[space.shape[0]]


@pytest.mark.parametrize(
    ("space", "cause"), [(spaces.Box(0, 1), "discrete actions"), (spaces.MultiDiscrete([100] * 9), "limit is 4096")]
)
def test_other_actions_are_refused(space, cause):
    with pytest.raises(ValueError, match=cause):
        Lives(lambda: Countdown([4], space), 2, 0)


def test_the_rate_falls_at_the_end_and_gradients_are_clipped():
    lives, seen = Lives(lambda: Countdown([5]), 2, 0), []
    policy = Policy(lives.width, 2, NoMemory())

    def note(optimiser, *_):
        gradients = [parameter.grad for parameter in policy.parameters() if parameter.grad is not None]
        seen.append((optimiser.param_groups[0]["lr"], float(torch.nn.utils.get_total_norm(gradients))))

    with register_optimizer_step_pre_hook(note):
        train(policy, lives, lambda *batch: 1e6 * tasks.ppo_loss(*batch), Schedule(60, rate=0.01))
    rates, norms = zip(*seen, strict=True)
    assert rates == pytest.approx([0.01] * 10 + [0.005] * 2) and norms == pytest.approx([1] * 12, rel=1e-3)


def test_each_term_of_the_loss_pulls_its_own_way():
    policy, lives = tasks.build("none", "tests/Countdown-v0", 0, count=2)
    episodes = lives.play(policy)

    def pulls(advantages, log_probs, steps=0):
        logits = log_probs.expand(*episodes.live.shape, 2).clone().requires_grad_()
        values = episodes.values.clone().requires_grad_()
        loss = tasks.ppo_loss(lambda *_: (logits.log_softmax(-1), values), episodes, advantages, steps)
        return [-part[episodes.live] for part in torch.autograd.grad(loss, [logits, values])]

    on_logits, on_values = pulls(torch.ones_like(episodes.values), torch.tensor([1.0, 0]))
    assert (on_values > 0).all() and (on_logits[:, 0] < 0).all()  # equal advantages leave only the entropy
    later = pulls(torch.ones_like(episodes.values), torch.zeros(2), tasks.WARM_UP)[1]
    assert (later > 100 * on_values).all()
    episodes.log_probs[:], favouring_0 = np.log(0.5), 1 - 2.0 * episodes.actions
    assert (pulls(favouring_0, torch.zeros(2))[0][:, 0] > 0).all()
    assert (pulls(favouring_0, torch.tensor([1.0, 0]))[0][:, 0] < 0).all()  # past the clip


def test_the_window_is_a_ring_and_attention_keeps_everything():
    for arm, wanted in [("window", torch.arange(SPAN) % 4), ("attention", torch.arange(SPAN))]:
        policy, lives = tasks.build(arm, "kvmem/Cued-v0", 0, num_slots=4, count=1)
        assert lives.play(policy).placed[0].tolist() == [[slot, 1] for slot in wanted.tolist()]


def test_useless_cue_bits_say_nothing_of_the_context():
    for name, spread in [("Cued", (0, 1)), ("CuedRandom", (1, 1)), ("CuedShared", (0, 0))]:
        world = make_env(f"kvmem/{name}-v0").unwrapped
        world.noise = 0
        world.reset(seed=0)
        within_a_visit, within_a_life = world.cues[:8].std(0), world.cues.std(0)
        assert (round(within_a_visit[:48].mean()), round(within_a_life[:48].mean())) == spread
        assert not within_a_visit[48:].any() and within_a_life[48:].mean() > 0.7


def test_slots_learn_a_popgym_task_through_their_attention():
    policy, lives = tasks.build("slots", "popgym-RepeatPreviousEasy-v0", 0)
    train(policy, lives, tasks.ppo_loss, Schedule(50_000))
    assert evaluate(policy, lives, 0)[0].mean() > 0.9
    with scrambled(policy.memory):
        assert evaluate(policy, lives, 0)[0].mean() < 0


@pytest.mark.parametrize(("arm", "settings"), behaviour.ARMS.items())
def test_a_life_writes_and_sleeps_as_its_arm_says(arm, settings):
    settings = behaviour.Arm(**settings)
    agent, policy, lives = behaviour.build(settings, 0, count=2)
    evaluate(policy, lives, 0)
    assert agent.n_sleep_writes == (8 * (320 // settings.sleep_every) if settings.sleep_every else 0)
    assert agent.n_writes == {"off": 0, "train_only": 80, "sense_only": 321, "both": 401}[settings.mode]
    assert agent.context_memory.design.consolidate == (arm != "crowded_replay")
    assert agent.context_memory.num_slots == (6 if arm.startswith("crowded") else 16)
    assert bool(policy.memory.output_dim) == (arm == "recurrent")
    lives.sense(torch.zeros(2, lives.width), torch.ones(2, dtype=torch.bool))
    assert agent.context_memory.mass.sum() == (2 if settings.mode in ("sense_only", "both") else 0)  # a new life


def test_a_learnt_policy_avoids_harm_through_the_read_alone():
    agent, policy, lives = behaviour.build(behaviour.Arm("sense_only"), 7)
    train(policy, lives, tasks.ppo_loss, Schedule(130_000))
    intact = outcome(*evaluate(policy, lives, 0)[1])
    with scrambled(agent.context_memory):
        lesioned = outcome(*evaluate(policy, lives, 0)[1])
    assert intact["harm_per_tick"] < lesioned["harm_per_tick"] / 2
    assert intact["reward_per_tick"] > lesioned["reward_per_tick"]


@pytest.mark.parametrize("mode", ["off", "sense_only"])
def test_what_the_body_felt_reaches_the_policy_only_by_a_write(mode):
    seen = []
    for felt in range(2):
        lives = behaviour.build(behaviour.Arm(mode), 0, count=1)[2]
        inputs = torch.ones(1, lives.width)
        inputs[0, :4], inputs[0, -1] = torch.eye(4)[felt], felt
        lives.sense(-torch.ones_like(inputs), torch.tensor([True]))
        seen.append(lives.sense(inputs, torch.tensor([False])))
    assert torch.allclose(*seen, atol=1e-5) == (mode == "off")
