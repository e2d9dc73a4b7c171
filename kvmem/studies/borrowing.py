"""Use what a notebook defines without running it, so that another notebook or a test needs no copy."""

import ast
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kvmem.studies.study import built_in


def _is_definition(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign):
        names = [part.id for part in ast.walk(node.targets[0]) if isinstance(part, ast.Name)]
        return all(name.isupper() for name in names)
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


def definitions(notebook: str | Path) -> Any:
    """The imports, functions, classes and upper-case constants of a study, by name, or of a `.py` notebook."""
    path = notebook if isinstance(notebook, Path) else built_in(notebook).path
    body = [node for node in ast.parse(path.read_text("utf-8")).body if _is_definition(node)]
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(ast.Module(body, []), path, "exec"), namespace)
    return SimpleNamespace(**namespace)
