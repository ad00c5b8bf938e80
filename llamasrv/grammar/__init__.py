"""Grammars and JSON schemas, as masks over the vocabulary."""
