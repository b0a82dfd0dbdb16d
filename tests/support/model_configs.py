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
LATENT = DENSE | {
    "model_type": "deepseek_v3",
    **{"kv_lora_rank": 64, "q_lora_rank": 96, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32},
    **{"v_head_dim": 40, "first_k_dense_replace": 1, "moe_intermediate_size": 128},
    **{"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 2},
}
"""Latent attention, one dense layer, and three with routed experts and a shared one."""
SLIDING = DENSE | {
    "model_type": "gpt_oss",
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    **{"sliding_window": 32, "intermediate_size": 256},
    **{"num_local_experts": 8, "num_experts_per_tok": 2},
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
    },
}
"""Every second layer has a window, and only the experts are in 4 bits."""
HYBRID = DENSE | {
    "model_type": "qwen3_next",
    **{"full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
}
"""Every second layer has linear attention, and the others gate their output."""
INDEXED = LATENT | {
    "model_type": "glm_moe_dsa",
    **{"index_topk": 64, "index_n_heads": 4, "index_head_dim": 40},
}
"""An indexer picks the 64 tokens that each query of the latent attention reads."""
STATE_SPACE = DENSE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*M-",
    **{"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16},
}
"""Two Mamba layers, one of attention, and one that is only an MLP without a gate."""
COMPRESSED = INDEXED | {
    "model_type": "deepseek_v4",
    **{"head_dim": 80, "o_groups": 4, "o_lora_rank": 24, "sliding_window": 16},
    "compress_ratios": [0, 4, 128, 4],
}
"""Each layer keeps a window, and three also keep one entry for every 4 or 128 tokens."""


def layers(source, tp=1):
    if isinstance(source, dict):
        Path("config.json").write_text(json.dumps(source, indent=1))
        source = "config.json"
    targets = read_inputs([str(source)], InputOptions(tp=tp, tokens=(1,))).targets
    return {target.source.split()[-1]: target.name.removeprefix("1x") for target in targets}
