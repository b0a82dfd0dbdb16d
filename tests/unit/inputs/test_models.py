import json
from pathlib import Path

import huggingface_hub
import pytest
from support.model_configs import DENSE

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.detection import InputOptions, read_inputs


def layers(source, tp=1):
    if isinstance(source, dict):
        Path("config.json").write_text(json.dumps(source, indent=1))
        source = "config.json"
    targets = read_inputs([str(source)], InputOptions(tp=tp, tokens=(1,))).targets
    return {target.source.split()[-1]: target.name.removeprefix("1x") for target in targets}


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
    config = DENSE | {"model_type": "mixtral", "num_local_experts": 8}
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


@pytest.mark.parametrize(
    ("model", "table"),
    [
        ("meta-llama--Meta-Llama-3.1-70B", "llama70B_untuned_gemm_bf16.csv"),
        ("openai--gpt-oss-120b", "gptoss_bf16_untuned_gemm.csv"),
    ],
)
@pytest.mark.parametrize("tp", [1, 8])
def test_layers_match_the_shapes_that_aiter_lists_for_the_model(shared_data, model, table, tp):
    listed = read_inputs([str(shared_data / "aiter" / table)], InputOptions()).targets
    found = layers(shared_data / "models" / model, tp)
    del found["lm_head"]
    assert len(found) >= 3
    assert set(found.values()) <= {target.name.partition("x")[2] for target in listed}


def test_every_reference_model_expands(shared_data):
    found = {f.parent.name: layers(f, tp=1) for f in shared_data.glob("models/*/config.json")}
    assert all(len(sizes) >= 3 for sizes in found.values())
    assert found["deepseek-ai--DeepSeek-R1"]["fused_qkv_a_proj"] == "2112x7168 fp8 block scales"
    assert found["moonshotai--Kimi-K2.5"]["q_b_proj"] == "12288x1536 bf16"
    assert found["Qwen--Qwen3.5-397B-A17B"]["qkv_proj"] == "17408x4096 bf16"
