"""What a notebook's own cells wire together. Its functions are tested apart, beside the mechanisms that they use."""

from functools import partial

import pytest
import torch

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


@pytest.mark.parametrize(("study", "intact"), [("cued-world", "sense_only"), ("memory-tasks", "slots")])
def test_the_scrambled_arm_is_scrambled(kernel, study, intact):
    values = [through_training(kernel(study, arm=arm))["spans"][0].values for arm in (intact, "scrambled")]
    assert not torch.equal(*values)
