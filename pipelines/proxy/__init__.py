"""The OpenAI-compatible server that applies an experience."""
