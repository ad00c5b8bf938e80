"""From a GGUF file to a plan."""
