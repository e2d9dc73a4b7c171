"""Small model-written data sets that ship with kvmem."""

from pathlib import Path


def shipped(name: str) -> Path:
    return Path(__file__).parent / name
