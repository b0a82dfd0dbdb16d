"""The commands in the scripts of plans that between them use every flag that a plan can write."""

import shlex

from support.estimates import DENSE, DRAFTING, folder_of, request_of

from rocmtune.core.estimate.deployment import Demand
from rocmtune.core.planning.plan import plan

_NEEDY = DRAFTING | {
    "model_type": "qwen3_next",
    **{"full_attention_interval": 2, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
    "auto_map": {"AutoConfig": "own.Config"},
    "max_position_embeddings": 10_000_000,
}


def planned_arguments(framework):
    """Returns the arguments of every server, from its model on, and those of every router."""
    reusing = Demand(2048, 256, 1, prefix_hit_rate=0.5)
    lines = {
        line
        for config, options in (
            (_NEEDY, {"demand": reusing, "kv_dtype": "fp8"}),
            (DENSE, {"draft_model": folder_of(DENSE | {"num_hidden_layers": 1}, "head")}),
        )
        for option in plan(request_of(config, 4, framework=framework, **options)).options
        for line in option.script
    }
    servers, routers = [], []
    for line in sorted(lines):
        line = (
            line.replace("${ROUTER_HOST:-", "")
            .replace("${ROUTER_PORT:-", "")
            .replace('}" -', '" -')
        )
        if '"$@"' in line:
            words = shlex.split(line.partition('"$@"')[0])
            model = next(index for index, word in enumerate(words) if word.startswith("/"))
            servers.append(words[model - words[model - 1].startswith("--") :])
        elif "--policy" in line:
            words = shlex.split(line.removesuffix("&"))
            routers.append(words[words.index("--host") :])
    return servers, routers
