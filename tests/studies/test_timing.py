import subprocess
import sys

from kvmem.studies.timing import measured


def test_a_commands_peak_memory_is_its_own():
    with measured(children=True) as cost:
        subprocess.run([sys.executable, "-c", "import time; held = b'x' * 50 * 2**20; time.sleep(1)"], check=True)
    assert 50 < cost.peak_mb < 100
