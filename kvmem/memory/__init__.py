"""Slot memories and their regularisers, in torch alone."""
