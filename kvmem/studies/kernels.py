"""Jupyter kernels forked from a server that has already imported torch: a new process a run, without the start-up."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import uuid
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import psutil
from jupyter_client import AsyncKernelManager, KernelConnectionInfo
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.provisioning import LocalProvisioner

from kvmem.studies.inputs import start_noting

LOG = "inputs.jsonl"  # beside a kernel's sockets
_MARK = "KVMEM_KERNEL"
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


def _kill_offspring(pid: int, mark: str) -> None:
    """One that has left the kernel's group is still its child, or else still has its environment."""
    doomed = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == mark]
    with contextlib.suppress(psutil.Error):
        doomed += psutil.Process(pid).children(recursive=True)
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _kill_offspring(os.getpid(), os.environ[_MARK])
    os.killpg(0, signal.SIGKILL)


def _serve(connection_file: str, environment: dict[str, str], beside: str) -> None:
    import numpy
    import torch
    from ipykernel.kernelapp import IPKernelApp
    from tqdm import tqdm

    gc.freeze()  # the collector need not walk the imported libraries
    os.setsid()  # so that a kill reaches whatever the notebook starts
    for stream in (1, 2):  # the notebook receives the output; the terminal should not
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.environ.clear()
    os.environ.update(environment | _ENVIRONMENT)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    sys.path.append(beside)
    # Forks would otherwise share the server's random state and its way of starting processes.
    numpy.random.seed()
    torch.seed()
    multiprocessing.set_start_method(None, force=True)
    tqdm.set_lock(threading.RLock())  # its usual lock is a semaphore, which a killed kernel would leak
    start_noting(f"{Path(connection_file).parent}/{LOG}")
    IPKernelApp.launch_instance(["-f", connection_file, "--HistoryManager.enabled=False"])


class ForkedKernel:
    """One kernel's process, with as much of `Popen` as a provisioner uses."""

    stdin = stdout = stderr = None

    def __init__(self, environment: dict[str, str], beside: Path) -> None:
        self.environment, self.beside, self.killed_for = dict(os.environ) | environment, beside, ""
        self.environment[_MARK] = uuid.uuid4().hex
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
        if number == signal.SIGKILL:
            _kill_offspring(self.process.pid, self.environment[_MARK])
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
