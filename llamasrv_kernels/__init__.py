"""Back ends that run a model's plan. They know nothing of requests."""
