"""Each layer of a quantised model gets the type and the scales that the server runs it in."""

import json
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import errors
from support.model_configs import DENSE

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.detection import InputOptions, read_inputs, read_model
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_layers import expert_layers, linear_layers

MOE = DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
MOE |= {"moe_intermediate_size": 256}
HYBRID = DENSE | {"model_type": "qwen3_5_text", "full_attention_interval": 4}
HYBRID |= {"linear_num_value_heads": 4, "linear_num_key_heads": 2}
HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
SIDE_FILE = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head", "*o_proj"]}}


def types_in(config):
    """For each layer that is quantised anywhere, how many layers have it in each type."""
    found = {}
    for layer in linear_layers(config, 1):
        found.setdefault(layer.name, {})[f"{layer.dtype} {layer.variant}".strip()] = layer.count
    return {name: types for name, types in found.items() if types.keys() != {"bf16"}}


def config_of(quantisation, model=DENSE):
    return ModelConfig("config.json", json.dumps(model | {"quantization_config": quantisation}))


def compressed(*groups, ignore=()):
    numbered = {f"group_{number}": each for number, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": numbered, "ignore": [*ignore]}


def group(weights="channel", inputs="token", targets=("Linear",), **more):
    return {
        "targets": [*targets],
        "weights": {"type": "float", "num_bits": 8, "strategy": weights, **more},
        "input_activations": inputs and {"strategy": inputs},
    }


def quark(dtype, qscheme, **more):
    spec = {"dtype": dtype, "qscheme": qscheme, **more}
    return {"weight": spec, "input_tensors": spec}


def quark_config(usual, **more):
    return {"quant_method": "quark", "global_quant_config": usual, **more}


@pytest.mark.parametrize(
    ("quantisation", "expected"),
    [
        (FP8, "fp8 scaleAB"),
        (BLOCKS, "fp8 block scales"),
        (FP8 | {"weight_block_size": [64, 64]}, "fp8 64x64 scales"),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        (compressed(group()), "fp8"),
        (compressed(group("tensor", "tensor")), "fp8 scaleAB"),
        (compressed(group("tensor", "token")), "fp8"),
        (compressed(group("block", "group", block_structure=[128, 128])), "fp8 block scales"),
        (compressed(group("group", "group", group_size=32)), "fp8 MX scales"),
        (compressed(group(inputs=None)), "fp8 16-bit activations"),
        (compressed(group("tensor", "tensor", type="int")), "int8"),
        (compressed(group("group", None, type="int", num_bits=4, group_size=128)), "int4"),
        (compressed(group("tensor_group", num_bits=4, group_size=16)), "fp4 NVFP4 scales"),
        (quark_config(quark("fp8_e4m3", "per_tensor")), "fp8 scaleAB"),
        (quark_config(quark("fp8_e4m3", "per_block", block_size=[128, 128])), "fp8 block scales"),
        (quark_config(quark("fp4", "per_group", group_size=32)), "fp4"),
        (
            quark_config(
                quark("fp4", "per_group", group_size=32)
                | {"input_tensors": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}
            ),
            "fp4 fp8 activations",
        ),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "fp8"),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, "fp4 NVFP4 scales"),
        ({"quant_method": "awq", "bits": 4, "version": "gemm"}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8 16-bit activations"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4"),
        # Only the KV cache, or only experts, which this model lacks.
        (compressed() | {"kv_cache_scheme": {"type": "float", "num_bits": 8}}, None),
        ({"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}, None),
        ({"quant_method": "mxfp4"}, None),
    ],
)
def test_each_method_gives_its_type_and_scales(quantisation, expected):
    names = ("qkv_proj", "o_proj", "mlp.gate_up_proj", "mlp.down_proj") if expected else ()
    assert types_in(config_of(quantisation)) == {name: {expected: 4} for name in names}


@pytest.mark.parametrize(
    ("quantisation", "plain_layers"),
    [
        (BLOCKS | {"ignored_layers": ["model.layers.0.self_attn.qkv_proj"]}, 1),
        (BLOCKS | {"modules_to_not_convert": [f"layers.2.self_attn.{x}_proj" for x in "qkv"]}, 1),
        (BLOCKS | {"modules_to_not_convert": ["model.layers.1", "model.layers.30"]}, 1),
        (BLOCKS | {"modules_to_not_convert": ["mtp.layers.0.self_attn", "visual", "proj"]}, 0),
        (quark_config(quark("int8", "per_channel"), exclude=["model.layers.[03].*"]), 2),
        (compressed(group(), ignore=[r"re:language_model\.model\.layers\.[012]\."]), 3),
        (compressed(group(), ignore=["model.layers.0"]), 0),
        (compressed(group(targets=[r"re:.*\.3\.self_attn\.[qkv]_proj$", "re:.*mlp"])), 3),
        ({"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["s.0.self", "gate"]}, 1),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {r"-:.*\.[12]\.self_attn": {}}}, 2),
    ],
)
def test_layers_are_left_out_one_by_one(quantisation, plain_layers):
    counts = types_in(config_of(quantisation))["qkv_proj"]
    assert counts.get("bf16", 0) == plain_layers and sum(counts.values()) == 4


@pytest.mark.parametrize("prefix", ["model", "model.language_model", "language_model.model"])
def test_a_hybrids_blocks_are_looked_up_in_the_layers_that_have_them(prefix):
    blocks = ["linear_attn", "linear_attn", "linear_attn", "self_attn"]
    ignore = [f"{prefix}.layers.{number}.{block}*" for number, block in enumerate(blocks)]
    quantisation = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ignore}
    config = config_of(quantisation, {"text_config": HYBRID | {"quantization_config": None}})
    assert types_in(config).keys() == {"mlp.gate_up_proj", "mlp.down_proj"}


LAYER_0 = {f"model.layers.0.self_attn.{x}_proj": {"quant_algo": "FP8"} for x in "qkv"}
EXPERTS = {f"model.layers.{n}.mlp.experts": {"quant_algo": "MXFP4"} for n in (1, 2, 3)}


@pytest.mark.parametrize(
    ("quantisation", "qkv", "experts"),
    [
        (
            quark_config(
                quark("fp4", "per_group", group_size=32),
                layer_quant_config={"*self_attn*": quark("fp8_e4m3", "per_channel")},
                exclude=[f"model.layers.3.mlp.experts.{n}.up_proj" for n in range(8)],
            ),
            {"fp8": 4},
            [("fp4", None), ("bf16", None)],
        ),
        (
            compressed(group("tensor", "tensor"), group(targets=["re:.*experts.*_proj$"])),
            {"fp8 scaleAB": 4},
            [("fp8", None)],
        ),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": LAYER_0 | EXPERTS},
            {"bf16": 3, "fp8 scaleAB": 1},
            [("bf16", None), ("fp4", None)],
        ),
        (FP8, {"fp8 scaleAB": 4}, [("fp8", "scaleAB")]),
        (BLOCKS | {"expert_dtype": "fp4"}, {"fp8 block scales": 4}, [("fp4", None)]),
    ],
)
def test_one_model_can_mix_schemes(quantisation, qkv, experts):
    config = config_of(quantisation, MOE)
    assert types_in(config)["qkv_proj"] == qkv and "router" not in types_in(config)
    assert [(spec["dtype"], spec.get("variant")) for spec in expert_layers(config, 1)] == experts


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        ({"quant_method": "aqlm"}, "'aqlm' is not known"),
        ({"quant_method": "gptq", "bits": 3}, "int3 weights"),
        (quark_config(quark("fp6_e2m3", "per_group", group_size=32)), "fp6 weights"),
        ({"quant_method": "modelopt", "quant_algo": "FP3"}, "'FP3' is not known"),
        (compressed(group(), ignore=["re:*mlp"]), "not a valid regular expression"),
        (FP8 | {"ignored_layers": ["q_proj"]}, "are not quantised alike"),
        ({"quant_method": "quark"}, "not as quantisers write it"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name_unless_the_type_is_given(quantisation, message):
    Path("config.json").write_text(config_of(quantisation).text)
    with pytest.raises(InputError, match=f"^config.json, line 1: .*{message}"):
        read_inputs(["config.json"], InputOptions())
    assert read_inputs(["config.json"], InputOptions(dtype="fp16")).targets


def test_experts_whose_scales_no_kernel_of_ours_takes_are_not_tuned_as_if_it_did():
    from rocmtune.core.backends.triton_moe.stack_kernels import StackMoe

    [per_tensor], [in_groups] = (
        expert_layers(config_of(each, MOE), 1) for each in (FP8, {"quant_method": "mxfp8"})
    )
    assert StackMoe.from_spec(per_tensor | {"M": 1}).is_fp8
    with pytest.raises(InputError, match="experts with MX scales cannot be tuned"):
        StackMoe.from_spec(in_groups | {"M": 1})


def test_a_side_file_counts_where_the_config_is_silent_and_is_kept_with_it():
    Path("config.json").write_text(json.dumps(DENSE))
    Path("hf_quant_config.json").write_text(json.dumps(SIDE_FILE))
    found = types_in(read_model("."))
    assert found["qkv_proj"] == {"fp8 scaleAB": 4} and "o_proj" not in found
    assert types_in(ModelConfig("stored", read_model(".").text)) == found
    Path("config.json").write_text(config_of(BLOCKS).text)
    assert types_in(read_model("."))["o_proj"] == {"fp8 block scales": 4}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("hf_quant_config.json", SIDE_FILE, "fp8 scaleAB"),
        ("quant_config.json", {"w_bit": 4}, "int4"),
    ],
)
def test_a_side_file_is_fetched_from_the_hub(monkeypatch, name, content, expected):
    hub = {"config.json": DENSE, name: content}

    def download(model_id, name):
        if name not in hub:
            raise errors.EntryNotFoundError(name)
        if hub[name] is None:
            raise OSError("503")
        Path(name).write_text(json.dumps(hub[name]))
        return name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert types_in(read_model("org/model"))["qkv_proj"] == {expected: 4}
    hub[name] = None
    with pytest.raises(InputError, match=f"gave no {name}"):
        read_model("org/model")
