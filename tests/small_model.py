"""Writes DistilGPT2 as a GGUF file for llama.cpp: `python tests/small_model.py OUT`.

conda-forge's llama.cpp ships no converter, and this model needs only a few lines of one.
"""

import json
import sys
from pathlib import Path

MODEL_ID = "distilbert/distilgpt2"


def download_model():
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(MODEL_ID, allow_patterns=files))


def write_gguf(path, layers=None, words=None):
    """With `layers` or `words`, only the first few: a model for a server, if not for a reader."""
    import gguf
    from safetensors.torch import load_file

    folder = download_model()
    config = json.loads((folder / "config.json").read_text())
    layers = layers or config["n_layer"]

    draft = path.with_suffix(".part")
    writer = gguf.GGUFWriter(draft, "gpt2")
    writer.add_block_count(layers)
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    vocabulary = tokenizer["vocab"]
    *ordinary, end_of_text = sorted(vocabulary, key=vocabulary.get)
    ordinary = ordinary[:words]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*ordinary, end_of_text])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(ordinary) + [gguf.TokenType.CONTROL])
    merges = tokenizer["merges"]
    writer.add_token_merges([m for m in merges if vocabulary[m.replace(" ", "")] < len(ordinary)])
    writer.add_bos_token_id(len(ordinary))
    writer.add_eos_token_id(len(ordinary))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if target := names.get_name(name, try_suffixes=[".weight", ".bias"]):
            if ".wte." in name:
                tensor = tensor[[*range(len(ordinary)), -1]]
            if ".h." in name and tensor.ndim == 2:
                # GPT-2 stores a layer's weights by input, where llama.cpp stores them by output.
                tensor = tensor.T.contiguous()
            is_multiplied = tensor.ndim == 2 and ".wpe." not in name
            writer.add_tensor(target, (tensor.half() if is_multiplied else tensor).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(path)


if __name__ == "__main__":
    write_gguf(Path(sys.argv[1]))
