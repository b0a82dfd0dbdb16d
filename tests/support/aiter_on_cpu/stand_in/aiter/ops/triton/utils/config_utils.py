from pathlib import Path

AITER_TRITON_CONFIGS_PATH = str(Path(__file__).parents[1] / "configs")
