"""What a notebook's own cells wire together. Its functions are tested apart, beside the mechanisms that they use."""

from functools import partial

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kvmem.studies.borrowing import definitions


def through_training(notebook):
    for cell in notebook.cells[: notebook.cells.index(notebook.cell_with('run.done("train")')) + 1]:
        notebook.run(cell)
    return notebook.names


def test_418d_gives_its_arm_the_orthogonality_loss_and_its_sleeper_every_sleep(kernel, monkeypatch):
    monkeypatch.delenv("KVMEM_QUICK")
    names = through_training(kernel("418d", arm="A0_orthogonal", p0_episodes=10, p1_episodes=10))
    assert names["diversity"]["without sleep"].iloc[-1] > 0.7 and names["sleeper"].agent.n_sleep_writes == 16


def test_bias_trains_with_the_loss_of_418d(kernel):
    names, losses = through_training(kernel("bias")), []
    for loss in (names["loss"], partial(definitions("418d").loss, p0_episodes=2)):
        trainer = names["Trainer"](names["build_agent"](names["worlds"][0], 0, horizon=2), loss, 0)
        for _ in range(3):
            trainer.live(names["worlds"][1])
        losses.append(torch.cat([parameter.flatten() for parameter in trainer.parameters]))
    assert torch.equal(*losses)


def test_cued_world_scrambles_its_arm_throughout(kernel):
    rewards = [through_training(kernel("cued-world", arm=arm))["rewards"] for arm in ("sense_only", "scrambled")]
    assert not torch.equal(*rewards)


def test_cued_world_explores_less_and_then_learns_more_slowly():
    notebook, explorations, rates = definitions("cued-world"), [], set()
    lives = notebook.build(notebook.Arm("off"), 0, lives=2)
    live = lives.live
    lives.live = lambda generation, exploration: explorations.append(exploration) or live(generation, exploration)
    with register_optimizer_step_pre_hook(lambda optimiser, *_: rates.add(optimiser.param_groups[0]["lr"])):
        notebook.train(lives, 4, rate=0.01, chunk=100)
    assert explorations == pytest.approx([0.5, 0.25, 0.05, 0.05]) and rates == {0.01, 0.005}
