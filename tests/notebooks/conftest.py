import sys

import jupytext
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from kvmem.studies.study import NOTEBOOKS, built_in


class Kernel:
    """A notebook's cells in one IPython shell, to be run in any order, with these parameters changed."""

    def __init__(self, notebook, **parameters):
        path = NOTEBOOKS / notebook if notebook.endswith(".py") else built_in(notebook).path
        changes = "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
        cells = [cell for cell in jupytext.read(path).cells if cell.cell_type == "code"]
        self.cells = [
            cell.source + (changes if "parameters" in cell.metadata.get("tags", []) else "") for cell in cells
        ]
        InteractiveShell.clear_instance()
        self.shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
        self.names = self.shell.user_ns

    def run(self, cell):
        """What the cell showed, figures included."""
        with capture_output() as shown:
            result = self.shell.run_cell(cell)
        result.raise_error()
        return [shown.stdout, *(output.data for output in shown.outputs)]

    def run_all(self):
        return [self.run(cell) for cell in self.cells]

    def cell_with(self, text):
        return next(cell for cell in self.cells if text in cell)


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setenv("KVMEM_QUICK", "1")
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    yield Kernel
    InteractiveShell.clear_instance()


@pytest.fixture(scope="session")
def tiny_folder(tiny, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny[0]().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
