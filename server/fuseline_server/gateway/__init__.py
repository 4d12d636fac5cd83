"""The processes that work per call: they decode, check, admit, count and encode, and load no torch."""
