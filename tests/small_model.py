"""Writes SmolLM2-135M-Instruct as a GGUF file for llama.cpp: `python tests/small_model.py OUT`.

conda-forge's llama.cpp ships no converter, and this model needs only a few lines of one.
"""

import json
import sys
from pathlib import Path

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(path, layers=None, words=None):
    """With `layers` or `words`, only the first few: a model for a server, if not for a reader."""
    import gguf
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download(MODEL_ID, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    layers = layers or config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    draft = path.with_suffix(".part")
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)[:words]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    merges = tokenizer["model"]["merges"]
    merges = [m if isinstance(m, str) else " ".join(m) for m in merges]
    writer.add_token_merges([m for m in merges if vocabulary[m.replace(" ", "")] < len(tokens)])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if target := names.get_name(name, try_suffixes=[".weight"]):
            tensor = tensor[:words] if "embed_tokens" in name else tensor
            if count := heads.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring pairs, where Hugging Face rotates a head's halves.
                halves = tensor.unflatten(0, (count, 2, -1))
                tensor = halves.transpose(1, 2).flatten(0, 2)
            writer.add_tensor(
                target, (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy()
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(path)


if __name__ == "__main__":
    write_gguf(Path(sys.argv[1]))
