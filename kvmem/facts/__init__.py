"""Teaching facts to a frozen language model."""
