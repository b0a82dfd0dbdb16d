import os
from pathlib import Path

from aiter.jit.core import AITER_CONFIGS, AITER_ROOT_DIR

VARIABLE = "AITER_CONFIG_GEMM_BF16"
ROW = "gfx950,256,64,320,256,False,torch.bfloat16,torch.bfloat16,False,False,hipblaslt,7,0,1,sglangs,0,0,0"  # noqa: E501


def install_aiter_tuned_tables():
    if VARIABLE not in os.environ:
        path = Path(AITER_ROOT_DIR, "temporary.csv")
        path.write_text(f"{Path(AITER_CONFIGS.get_config_file(VARIABLE)).read_text()}{ROW}\n")
        os.environ[VARIABLE] = str(path)
        AITER_CONFIGS.get_config_file.cache_clear()
