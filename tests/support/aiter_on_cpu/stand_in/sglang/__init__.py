"""SGLang's linear layers and its own rows for AITER, in outline. It imports nothing of ours."""
