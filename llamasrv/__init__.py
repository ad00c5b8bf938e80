"""A drop-in replacement for llama.cpp's HTTP server."""

__version__ = "0.1.0"
