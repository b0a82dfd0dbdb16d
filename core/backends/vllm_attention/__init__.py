"""The backend that chooses among vLLM's attention back ends."""
