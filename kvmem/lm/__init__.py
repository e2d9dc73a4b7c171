"""Slot memories inside frozen Hugging Face causal language models."""
