"""Tasks, slots and the update loop."""
