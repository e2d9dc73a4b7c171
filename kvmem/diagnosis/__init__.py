"""Metrics and findings for any slot memory, in torch alone."""
