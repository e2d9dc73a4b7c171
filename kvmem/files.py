"""Writes that a kill cannot leave half done."""

import json
import os
import uuid
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def storable(values: dict[str, Any]) -> dict[str, Any]:
    """With any value that JSON cannot hold, such as a set, as its Python text."""
    stored = {}
    for name, value in values.items():
        try:
            stored[name] = json.loads(json.dumps(value, allow_nan=False))
        except TypeError, ValueError:
            stored[name] = repr(value)
    return stored


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
