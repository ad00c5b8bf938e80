"""Guesses at a task's next tokens, which the model then checks all at once. They never change its output."""
