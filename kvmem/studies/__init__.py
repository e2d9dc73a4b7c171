"""Sweep a notebook over arms and seeds, and report on the results."""
