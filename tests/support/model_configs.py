"""Configurations of small made-up models, in the form that the Hugging Face Hub holds."""

import json
from pathlib import Path

from rocmtune.core.inputs.detection import InputOptions, read_inputs

DENSE = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1400,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "num_hidden_layers": 4,
}


def layers(source, tp=1):
    if isinstance(source, dict):
        Path("config.json").write_text(json.dumps(source, indent=1))
        source = "config.json"
    targets = read_inputs([str(source)], InputOptions(tp=tp, tokens=(1,))).targets
    return {target.source.split()[-1]: target.name.removeprefix("1x") for target in targets}
