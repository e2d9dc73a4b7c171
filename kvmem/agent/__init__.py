"""A small agent with a slot memory, the worlds that it lives in, and its training."""
