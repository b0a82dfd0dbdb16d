"""Configurations of small made-up models, in the form that the Hugging Face Hub holds."""

DENSE = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1400,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "num_hidden_layers": 4,
}
