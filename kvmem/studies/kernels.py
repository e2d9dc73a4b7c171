"""Jupyter kernels forked from a server that has already imported torch: a new process a run, without the start-up."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

from jupyter_client import AsyncKernelManager, KernelConnectionInfo
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.provisioning import LocalProvisioner

_CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS = [
    "tqdm.auto",
    "ipykernel.kernelapp",
    "ipykernel.debugger",
    "matplotlib.pyplot",
    "pandas",
    "torch",
    "kvmem.studies.kernels",
]
_IF_NAMED = {  # text in a notebook → what is worth importing ahead
    "kvmem.agent": ["torch._dynamo", "gymnasium"],
    "optim": ["torch._dynamo"],
    "kvmem.facts": ["sentence_transformers"],
    "kvmem.lm": ["transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"],
}
# Read at import, so they are set before the server starts. A notebook's `threads` raises torch's share afterwards.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYDEVD_DISABLE_FILE_VALIDATION": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),  # with the next, stops glibc handing memory back between training steps
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages, since every step walks all the weights
    "TOKENIZERS_PARALLELISM": "false",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
}


def start_server(notebooks: str) -> None:
    """Begin importing what the text of these notebooks needs. This returns at once."""
    _CONTEXT.set_forkserver_preload(
        _ALWAYS + [name for key, names in _IF_NAMED.items() if key in notebooks for name in names]
    )
    original = dict(os.environ)
    os.environ.update(_ENVIRONMENT)
    try:
        forkserver.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(original)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _serve(connection_file: str, environment: dict[str, str], beside: str) -> None:
    import numpy
    import torch
    from ipykernel.kernelapp import IPKernelApp
    from tqdm import tqdm

    gc.freeze()  # the collector need not walk the imported libraries
    os.setsid()  # so that a kill reaches whatever the notebook starts
    threading.Thread(target=_die_with_parent, daemon=True).start()
    for stream in (1, 2):  # the notebook receives the output; the terminal should not
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.environ.clear()
    os.environ.update(environment | _ENVIRONMENT)
    sys.path.append(beside)
    # Forks would otherwise share the server's random state and its way of starting processes.
    numpy.random.seed()
    torch.seed()
    multiprocessing.set_start_method(None, force=True)
    tqdm.set_lock(threading.RLock())  # its usual lock is a semaphore, which a killed kernel would leak
    IPKernelApp.launch_instance(["-f", connection_file, "--HistoryManager.enabled=False"])


class ForkedKernel:
    """One kernel's process, with as much of `Popen` as a provisioner uses."""

    stdin = stdout = stderr = None

    def __init__(self, environment: dict[str, str], beside: Path) -> None:
        self.environment, self.beside, self.killed_for = dict(os.environ) | environment, beside, ""
        self.process: Any = None

    def start(self, connection_file: str) -> None:
        process = _CONTEXT.Process(target=_serve, args=(connection_file, self.environment, str(self.beside)))
        process.start()
        self.process = process
        if self.killed_for:
            self.kill()

    def poll(self) -> int | None:
        return self.process.exitcode

    def wait(self) -> int:
        self.process.join()
        return self.process.exitcode

    def send_signal(self, number: int) -> None:
        for send in (os.killpg, os.kill):  # it has no group of its own for its first moment
            with contextlib.suppress(ProcessLookupError, PermissionError):
                return send(self.process.pid, number)

    def kill(self, reason: str = "") -> None:
        self.killed_for = self.killed_for or reason
        if self.process is not None:
            self.send_signal(signal.SIGKILL)

    def manager(self, sockets: tempfile.TemporaryDirectory) -> type[AsyncKernelManager]:
        """A manager class for nbclient. It uses no kernelspec, which could name another interpreter, and no port."""
        kernel = self

        class Provisioner(LocalProvisioner):
            async def launch_kernel(self, cmd: list[str], **_: Any) -> KernelConnectionInfo:
                kernel.start(cmd[-1])
                self.process, self.pid = kernel, kernel.process.pid  # type: ignore[assignment]
                return self.connection_info

        class Manager(AsyncKernelManager):
            kernel_spec = KernelSpec(argv=[sys.executable, "{connection_file}"], language="python")

            def __init__(self, **options: Any) -> None:
                where = {"ip": f"{sockets.name}/kernel", "connection_file": f"{sockets.name}/kernel.json"}
                super().__init__(transport="ipc", cache_ports=False, **where, **options)
                self.provisioner = Provisioner(kernel_spec=self.kernel_spec, parent=self)

            def format_kernel_cmd(self, extra_arguments: Any = None) -> list[str]:
                return [self.connection_file]

        return Manager
