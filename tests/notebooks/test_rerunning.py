"""Cells can be run again, interrupted, or run out of order, in one kernel."""

import itertools
import re
from contextlib import suppress

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

from kvmem.lm import hardware
from kvmem.studies.study import BUILT_IN, Refusal

TIMED = r"ms_per_tick|seconds\w*|forward_passes|peak_mb|time_ratio"
TIMINGS = rf"({TIMED})</th>\\n\s*<td>[^<]*|(took|takes|retrieval) [\d.]+ s|Out\[\d+\]"


def comparable(shown):
    return re.sub(TIMINGS, "", repr(shown))


def counting_forward_passes(calls, stop_at=None):
    def note(*_):
        if next(calls) == stop_at:
            raise KeyboardInterrupt

    return register_module_forward_pre_hook(note)


@pytest.mark.parametrize("study", [study for study in BUILT_IN if study != "speed"])
def test_a_cell_run_again_or_after_an_interrupt_gives_the_clean_runs_output(kernel, tiny_folder, monkeypatch, study):
    if study == "use":  # whose quick size names a model of its own
        monkeypatch.setattr(hardware, "load_model", lambda _, load=hardware.load_model: load(tiny_folder))
    settings = {"model": tiny_folder, "dtype": "float32", "threads": 1} if study in ("anti-collapse", "facts") else {}
    clean, expected, passes = kernel(study, **settings), [], []
    for cell in clean.cells:
        with counting_forward_passes(calls := itertools.count()):
            expected.append(comparable(clean.run(cell)))
        passes.append(next(calls))

    explored = kernel(study, **settings)
    for cell, wanted, count in zip(explored.cells, expected, passes, strict=True):
        explored.run(cell)
        if count:
            with suppress(KeyboardInterrupt), counting_forward_passes(itertools.count(), stop_at=count // 2):
                explored.run(cell)
        assert comparable(explored.run(cell)) == wanted, cell
    for cell, wanted in reversed(list(zip(explored.cells, expected, strict=True))):  # now after the cells below it
        if wanted != comparable([""]):
            assert comparable(explored.run(cell)) == wanted, cell


def test_a_verdict_never_names_another_arm_than_the_one_that_ran(kernel):
    notebook = kernel("write-paths", arm="both")
    assert "Mode both" in repr(notebook.run_all()[-1])
    notebook.run('arm = "off"')
    with pytest.raises(Refusal, match="arm is no longer 'both'"):
        notebook.run(notebook.cells[-1])
    notebook.run(notebook.cell_with("kvmem.Run("))
    with pytest.raises(Refusal, match="not all from this run"):
        notebook.run(notebook.cells[-1])
    for cell in notebook.cells[2:]:
        shown = notebook.run(cell)
    assert "Mode off makes 0.0" in repr(shown)


def test_results_from_before_the_last_training_are_refused(kernel):
    notebook = kernel("bias")
    notebook.run_all()
    notebook.run(notebook.cell_with('run.done("train")'))
    with pytest.raises(Refusal, match="train, then test the bias"):
        notebook.run(notebook.cells[-1])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("return agent.compute_e1", "return 2 * agent.compute_e1", "loss has been edited"),
        ('mode": "sense_only"', 'mode": "both"', "entry in ARMS has changed"),
    ],
)
def test_results_from_before_an_edit_are_refused(kernel, old, new, cause):
    notebook = kernel("write-paths")
    notebook.run_all()
    notebook.run(notebook.cell_with(old).partition("drafted_log")[0].replace(old, new))
    with pytest.raises(Refusal, match=cause):
        notebook.run(notebook.cells[-1])


def test_an_edit_below_the_training_needs_no_new_training(kernel):
    notebook = kernel("bias")
    notebook.run_all()
    notebook.run_all()
    edited = notebook.cells.index(notebook.cell_with("def effect_of"))
    for cell in notebook.cells[edited:]:
        shown = notebook.run(cell.replace("slot_scale=1,", "slot_scale=2,"))
    assert "Verdict" in repr(shown)


def test_a_parameter_is_checked_in_a_kernel_too(kernel):
    with pytest.raises(Refusal, match="episodes must be at least 1"):
        kernel("write-paths", episodes=0).run_all()
