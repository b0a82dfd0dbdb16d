"""The weights and KV caches of small made-up models, against arithmetic."""

from support.estimates import folder_of, model_of
from support.model_configs import COMPRESSED, HYBRID, INDEXED, LATENT, SLIDING

from rocmtune.core.estimate.ceiling import model_size
from rocmtune.core.inputs.detection import read_model

HEAD = 1024 * 512  # The vocabulary is padded there, and not in the embedding table.
SLIDING_DENSE = 4 * (768 + 512 + 8) * 512 + HEAD
SLIDING_EXPERT = 4 * 3 * 512 * 256


def test_a_latent_cache_is_whole_on_every_rank():
    model = model_of(LATENT)
    assert model.kv_bytes(100, 1, "bf16") == model.kv_bytes(100, 4, "bf16") == 100 * 4 * 80 * 2
    assert model_size(model.config).cache_bytes_read(100, "fp8") == 100 * 4 * (64 + 16)


def test_a_sliding_layer_keeps_only_its_window():
    model = model_of(SLIDING)
    assert model.kv_bytes(100, 1, "bf16") == (2 * 100 + 2 * 32) * 2 * 2 * 64 * 2
    assert model_size(model.config).cache_bytes_read(100, "bf16") == model.kv_bytes(100, 1, "bf16")


def test_linear_attention_keeps_a_state_of_one_size_at_any_length():
    model, state, token = model_of(HYBRID), 2 * 8 * 16 * 32 * 2, 2 * 2 * 2 * 64 * 2
    assert [model.kv_bytes(n, 1, "bf16") for n in (0, 1000)] == [state, state + 1000 * token]
    assert model.kv_bytes(0, 2, "fp8") == state / 2


def test_sparse_attention_keeps_every_token_and_reads_few():
    model, keys = model_of(INDEXED), 1000 * 4 * 40
    assert model.kv_bytes(1000, 1, "bf16") == 1000 * 4 * 80 * 2 + keys
    assert model_size(model.config).cache_bytes_read(1000, "bf16") == 64 * 4 * 80 * 2 + keys


def test_compressed_attention_keeps_a_window_and_one_entry_for_each_group():
    entries = 4 * 16 + 2 * 1280 / 4 + 1280 / 128
    assert model_of(COMPRESSED).kv_bytes(1280, 1, "fp8") == entries * 80 + 2 * 1280 / 4 * 40


def test_experts_in_four_bits_are_stored_with_their_scales():
    stored = 2 * (SLIDING_DENSE + 1000 * 512) + 8 * SLIDING_EXPERT * 17 / 32
    assert model_of(SLIDING).weight_bytes(1, 1) == stored


def test_a_four_bit_copy_of_an_fp8_model_with_experts_has_its_attention_in_16_bits():
    in_fp8 = LATENT | {"quantization_config": {"quant_method": "fp8"}}
    types = {layer.name: layer.dtype for layer in model_of(in_fp8, "fp4").linears(1)}
    assert (types["q_b_proj"], types["mlp.down_proj"], types["router"]) == ("bf16", "fp4", "bf16")


def test_only_the_chosen_experts_are_active():
    size = model_size(read_model(folder_of(SLIDING)))
    assert (size.dense_bytes, size.expert_bytes) == (2 * SLIDING_DENSE, 8 * SLIDING_EXPERT / 2)
    assert size.active_parameters == {"bf16": SLIDING_DENSE, "fp4": 2 * SLIDING_EXPERT}
