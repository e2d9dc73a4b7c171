import signal
import subprocess
import sys

import pytest

NOTEBOOK = """# %% [markdown]
# # My study of $x^2$
# %% tags=["study"]
ARMS = {"low": {"gain": 1}, "high": {"gain": 2}, "raises": {}, "exits": {},
        "dies": {}, "hangs": {}, "mute": {}, "late": {}}
DEFAULT_ARMS = ["low", "high"]
SEEDS = [1]
# %% tags=["parameters"]
arm = "low"
seed = 1
rate = 0.5
label = "off"
data = ""
# %%
import os, sys, time, torch, kvmem
run = kvmem.Run(globals())
print("reached the second cell")
open(f"pid-{arm}", "w").write(str(os.getpid()))
# %%
if arm == "raises": raise ValueError("<b>boom</b>")
if arm == "exits": sys.exit(0)
if arm == "dies": os.kill(os.getpid(), 9)
while arm == "hangs" and not os.path.exists("go"): time.sleep(0.1)
metrics = {"score": run.settings.get("gain", 0) * rate + torch.rand(1).item(), "undefined": float("nan")}
if arm != "mute": run.finish(metrics, label)
assert arm != "late"
"""


@pytest.fixture
def command(tmp_path):
    """Starts `kvmem run mine.py` in an empty folder."""
    (tmp_path / "mine.py").write_text(NOTEBOOK)

    def start(*words, wait=True):
        line = [sys.executable, "-m", "kvmem", "run", "mine.py", "--out", "out {x}", *words]
        # A suite started in the background ignores Ctrl-C, and the command would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        signal.signal(signal.SIGINT, before)
        if wait:
            process.text = process.communicate(timeout=180)[0]
        return process

    return start


@pytest.fixture
def home(tmp_path):
    return tmp_path / "out {x}" / "mine"
