"""Chooses among vLLM's attention back ends."""
