"""What the plug-in for live changes relies on, against the published source of each release."""

import os
import sys
from pathlib import Path

import pytest

from rocmtune.core.backends.reliances.check import packages

RELIED_ON = {
    "vllm": {
        "plugins/__init__.py": ['"vllm.general_plugins"', "envs.VLLM_PLUGINS"],
        "v1/engine/core.py": ["load_general_plugins()"],
        "v1/core/sched/interface.py": ["def has_unfinished_requests(self)"],
        "config/scheduler.py": ["long_prefill_token_threshold:", "enable_chunked_prefill:"],
        "v1/core/sched/scheduler.py": [
            "def schedule(self",
            "token_budget = self.max_num_scheduled_tokens",
            "assert len(self.running) <= self.max_num_running_reqs",
            "total_num_scheduled_tokens=total_num_scheduled_tokens",
            "scheduler_config.long_prefill_token_threshold",
        ],
    },
    "sglang": {
        "srt/plugins/__init__.py": ['"sglang.srt.plugins"', "envs.SGLANG_PLUGINS"],
        "srt/runtime_context.py": ["def get_spec()", "def get_parallel()"],
        "srt/managers/io_struct.py": ["class SetInternalStateReq("],
        "srt/managers/schedule_batch.py": ["def batch_size(self)", "extend_num_tokens:"],
        "srt/managers/scheduler_components/internal_state.py": [
            '"max_running_requests_cap": _UpdateHandler',
            '"speculative_accept_threshold_single": _UpdateHandler',
            '"speculative_accept_threshold_acc": _UpdateHandler',
        ],
        "srt/managers/scheduler.py": [
            *("load_plugins()", "self.run_batch(batch)", "def is_fully_idle("),
            *("def set_internal_state(self", "def get_max_running_requests(self)"),
            "chunked_prefill_size = self.chunked_prefill_size",
            "get_parallel().attn_dp_size",
        ],
    },
}


@pytest.mark.parametrize(
    ("name", "release"), [(name, each) for name in RELIED_ON for each in packages()[name].releases]
)
def test_each_claimed_release_has_what_the_plug_in_uses(name, release):
    folder = Path(sys.prefix, "stack-sources", f"{name}-{release}", name)
    if not folder.is_dir() and not os.environ.get("ROCMTUNE_NEEDS_STACK_SOURCES"):
        pytest.skip("needs scripts/fetch-stack-sources")
    for file, texts in RELIED_ON[name].items():
        source = (folder / file).read_text()
        assert [text for text in texts if text not in source] == [], file
