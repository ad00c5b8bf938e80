"""Saved slots: a slot's part of the cache, as a file."""
