"""vLLM as a rollout back end."""
