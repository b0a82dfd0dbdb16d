"""Published model configs give the layers and sizes that are published for those models."""

import pytest
from support.model_configs import layers

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.ceiling import model_size
from rocmtune.core.inputs.detection import InputOptions, read_inputs, read_model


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


@pytest.mark.parametrize(
    ("name", "weights_gb", "kv_bytes_at_8192"),
    [
        ("meta-llama--Meta-Llama-3.1-70B", 141, 8192 * 80 * 2 * 8 * 128 * 2),
        ("deepseek-ai--DeepSeek-R1", 674, 8192 * 61 * (512 + 64) * 2),
        ("openai--gpt-oss-120b", 65, 18 * (8192 + 128) * 2 * 8 * 64 * 2),
        ("zai-org--GLM-5-FP8", 746, 8192 * 78 * ((512 + 64) * 2 + 128)),
        ("Qwen--Qwen3.5-397B-A17B", 793, 8192 * 15 * 2 * 2 * 256 * 2 + 45 * 64 * 128 * 128 * 4),
    ],
)
def test_real_models_have_their_sizes(shared_data, name, weights_gb, kv_bytes_at_8192):
    model = Architecture(read_model(str(shared_data / "models" / name)))
    assert model.weight_bytes(1, 1) / 1e9 == pytest.approx(weights_gb, rel=0.01)
    assert model.kv_bytes(8192, 1, "bf16") == kv_bytes_at_8192


@pytest.mark.parametrize(
    ("model", "gigabytes", "active_billions"),
    [
        ("meta-llama--Meta-Llama-3.1-70B", 139, 69.5),
        ("Qwen--Qwen3-30B-A3B", 60.4, 3.04),
        ("deepseek-ai--DeepSeek-R1", 671, 36.6),
        ("openai--gpt-oss-120b", 60.4, 5.13),
    ],
)
def test_real_models_have_their_published_sizes(shared_data, model, gigabytes, active_billions):
    size = model_size(read_model(str(shared_data / "models" / model)))
    assert size.weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.01)
    assert sum(size.active_parameters.values()) / 1e9 == pytest.approx(active_billions, rel=0.01)
