"""How many published model configs are read, and are their shapes those that AITER has tuned?

python -m benchmarks.model_configs AICONFIGURATOR_CONFIGS AITER_TABLES

The first folder is aic-core/src/aiconfigurator_core/model_configs of ai-dynamo/aiconfigurator, and
the second is aiter/configs/model_configs of ROCm/aiter.
"""

import csv
import sys
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.inputs.model_config import ModelConfig, read_config
from rocmtune.core.inputs.model_layers import expert_layers, linear_layers

TABLES_OF_MODELS = {
    "Qwen--Qwen3.5-397B-A17B": ["*qwen3_5_397b*", "*qwen3.5_397b*"],
    "nvidia--Qwen3.6-27B-NVFP4": ["*qwen36_27b*"],
    "Qwen--Qwen3-VL-235B-A22B-Instruct": ["*qwen3_vl_235b*", "qwen3_vl_fp4*"],
    "Qwen--Qwen3-VL-32B-Instruct": ["*qwen3_vl_32b*"],
    "zai-org--GLM-5-FP8": ["*glm5*"],
    "deepseek-ai--DeepSeek-V3.2": ["*dsv3*", "*ds_v3*"],
    "deepseek-ai--DeepSeek-V4-Pro": ["dsv4*"],
    "MiniMaxAI--MiniMax-M3": ["*minimax_m3*"],
    "moonshotai--Kimi-K2.5": ["kimik2*", "kimi_*"],
    "moonshotai--Kimi-K3": ["*kimik3*"],
}
TP_SIZES = (1, 2, 4, 8)


def count_readable(configs: Path) -> None:
    paths = [path for path in sorted(configs.glob("*_config.json")) if "hf_quant" not in path.name]
    read = 0
    for path in paths:
        try:
            config = read_config(path)
            linear_layers(config, 1), expert_layers(config, 1), Architecture(config)
            read += 1
        except InputError as error:
            print(error)
    print(f"{read} of {len(paths)} configs are read")


def tuned_sizes(tables: list[Path]) -> set[tuple[int, int]]:
    """Returns N and K of every GEMM in the tables, and the two widths of every set of experts."""
    found = set()
    for table in tables:
        for row in csv.DictReader(table.read_text().replace(" ", "").splitlines()):
            n, k = row.get("N") or row.get("inter_dim"), row.get("K") or row.get("model_dim")
            if n and k and n.isdecimal() and k.isdecimal():
                found.add((int(n), int(k)))
    return found


def sizes_by_layer(config: ModelConfig) -> dict[str, set[tuple[int, int]]]:
    """Returns the sizes that each layer has at any TP. Servers run the LM head outside AITER."""
    found: dict[str, set[tuple[int, int]]] = {}
    for tp in TP_SIZES:
        for layer in linear_layers(config, tp)[:-1]:
            found.setdefault(layer.name, set()).add((layer.n, layer.k))
        for spec in expert_layers(config, tp):
            found.setdefault("experts", set()).add((int(spec["N"]), int(spec["K"])))
    return found


def main(configs: Path, tables: Path) -> None:
    count_readable(configs)
    matched = total = 0
    for model, patterns in TABLES_OF_MODELS.items():
        tuned = tuned_sizes([path for pattern in patterns for path in tables.glob(pattern)])
        layers = sizes_by_layer(read_config(configs / f"{model}_config.json"))
        absent = [name for name, sizes in layers.items() if not sizes & tuned]
        matched, total = matched + len(layers) - len(absent), total + len(layers)
        print(
            f"{model}: {len(layers)} layers; not in AITER's tables: {', '.join(absent) or 'none'}"
        )
    print(f"{matched} of {total} layers are in AITER's tables for their model")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
