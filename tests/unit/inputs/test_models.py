import json
from pathlib import Path

import huggingface_hub
import pytest
from support.model_configs import (
    COMPRESSED,
    DENSE,
    HYBRID,
    INDEXED,
    LATENT,
    SLIDING,
    STATE_SPACE,
    layers,
)

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_structure import structure_of


def test_a_dense_model_is_fused_and_sharded():
    assert layers(DENSE, tp=4) == {
        "qkv_proj": "256x512 bf16",  # two query heads, and a copy of one KV head
        "o_proj": "512x128 bf16",
        "mlp.gate_up_proj": "700x512 bf16",
        "mlp.down_proj": "512x350 bf16",
    }  # lm_head, 1024 / 4 by 512, is the same GEMM as qkv_proj


def test_head_size_bias_and_type_come_from_the_config():
    found = layers(
        {"text_config": DENSE | {"model_type": "qwen2", "head_dim": 128, "dtype": "float16"}}
    )
    assert (found["qkv_proj"], found["o_proj"]) == ("1536x512 fp16+bias", "512x1024 fp16")


def test_routed_experts_are_not_gemms_and_quantised_layers_say_so():
    quantisation = {
        "quant_method": "fp8",
        "modules_to_not_convert": ["model.layers.*.self_attn.o_proj"],
    }
    config = DENSE | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    assert layers(config | {"quantization_config": quantisation}) == {
        "qkv_proj": "768x512 fp8 scaleAB",
        "o_proj": "512x512 bf16",
        "router": "8x512 bf16",
        "lm_head": "1024x512 bf16",
    }


@pytest.mark.parametrize(
    ("config", "tp", "message"),
    [
        (DENSE, 3, "line 5: --tp 3 does not divide num_attention_heads"),
        (DENSE | {"hidden_size": "big"}, 1, "line 3: hidden_size is 'big'"),
        (DENSE | {"intermediate_size": None}, 1, "intermediate_size is missing"),
        (DENSE | {"model_type": "gpt2"}, 1, "the layers of 'gpt2' models are not known"),
        ({"traceEvents": 1}, 1, "config.json"),
    ],
)
def test_a_config_that_cannot_be_expanded_says_why(config, tp, message):
    with pytest.raises(InputError, match=message):
        layers(config, tp)


def test_broken_json_names_its_line():
    Path("config.json").write_text('{\n"model_type": "llama",\n}')
    with pytest.raises(InputError, match=r"config\.json, line [23]: not valid JSON"):
        layers(".")


def test_only_a_model_id_goes_to_the_hub(monkeypatch):
    Path("cached.json").write_text(json.dumps(DENSE))
    Path("models").mkdir()
    asked = []

    def download(model_id, name):
        if name != "config.json":
            raise huggingface_hub.errors.EntryNotFoundError(name)
        asked.append(model_id)
        if model_id != "org/model":
            raise OSError("404")
        return "cached.json"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert layers("org/model")["o_proj"] == "512x512 bf16"
    with pytest.raises(InputError, match="org/absent: no such file, and the Hugging Face hub"):
        layers("org/absent")
    for mistyped in ("models/private", "data/shapes.csv"):
        with pytest.raises(InputError, match="No such file"):
            layers(mistyped)
    assert asked == ["org/model", "org/absent"]


def test_latent_attention_and_a_shared_expert_have_their_own_layers():
    found = layers(LATENT, tp=2)
    assert found["fused_qkv_a_proj"] == "176x512 bf16"  # 96 + 64 + 16, whole on each rank
    assert found["q_b_proj"] == "192x96 bf16"  # four heads of 32 + 16
    assert found["kv_b_proj"] == "288x64 bf16"  # four heads of 32 + 40
    assert found["o_proj"] == "512x160 bf16"
    assert found["mlp.gate_up_proj"] == "1400x512 bf16"
    assert found["mlp.shared_experts.gate_up_proj"] == "128x512 bf16"


def test_a_hybrid_model_has_linear_attention_and_a_gate_beside_its_queries():
    found = layers(HYBRID)
    assert found["qkv_proj"] == "1280x512 bf16"  # eight heads twice, and two each of K and V
    assert found["in_proj_qkvz"] == "640x512 bf16"  # 4 x 16 and 8 x 32, twice each
    assert (found["in_proj_ba"], found["out_proj"]) == ("16x512 bf16", "512x256 bf16")


def test_sparse_attention_has_an_indexer_that_no_rank_divides():
    found = layers(INDEXED, tp=2)
    assert found["indexer.wq_b"] == "160x96 bf16"  # four heads of 40, from the queries' rank
    assert found["indexer.wk_weights_proj"] == "44x512 bf16"


def test_a_multimodal_config_gives_its_language_models_layers():
    vision = {"hidden_size": 64, "num_attention_heads": 2}
    inner = HYBRID | {"model_type": "qwen3_5_text"}
    whole = {"model_type": "qwen3_5", "vision_config": vision, "text_config": inner}
    assert layers(whole) == layers(HYBRID)


def test_each_layer_of_a_state_space_hybrid_has_one_block():
    assert layers(STATE_SPACE, tp=2) == {
        "in_proj": "292x512 bf16",  # x and z of four heads of 32, B and C of 16, and four steps
        "out_proj": "512x128 bf16",
        "qkv_proj": "384x512 bf16",
        "o_proj": "512x256 bf16",
        "mlp.up_proj": "700x512 bf16",
        "mlp.down_proj": "512x700 bf16",
        "lm_head": "512x512 bf16",
    }


def test_compressed_attention_projects_its_output_in_groups():
    found = layers(COMPRESSED, tp=2)
    assert (found["fused_wqa_wkv"], found["wq_b"]) == ("176x512 bf16", "320x96 bf16")
    assert found["wo_b"] == "512x48 bf16"  # two of the four groups, each of rank 24


@pytest.mark.parametrize(
    "rule",
    [
        {"first_k_dense_replace": 2},
        {"mlp_only_layers": [0, 1]},
        {"moe_layer_freq": [0, 0, 1, 1]},
        {"mlp_layer_types": ["dense", "dense", "sparse", "sparse"]},
        {"moe_layers_enum": "2,3"},
    ],
)
def test_every_way_of_naming_the_layers_with_experts_is_read(rule):
    structure = structure_of(ModelConfig("config", json.dumps(LATENT | rule)))
    assert structure.blocks[structure.experts] == (2, 3)


def test_gpt_oss_has_a_bias_in_its_attention_and_its_router():
    found = layers(SLIDING)
    assert [found[name] for name in ("qkv_proj", "o_proj", "router")] == [
        f"{size} bf16+bias" for size in ("768x512", "512x512", "8x512")
    ]
