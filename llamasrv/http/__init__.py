"""Routes, request schemas and responses."""
