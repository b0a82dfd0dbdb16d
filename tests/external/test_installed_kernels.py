"""Our calls into vLLM and SGLang against those packages themselves, where they are installed."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch
from support.sessions import add_trial, amd_environment, new_session

from rocmtune.core.backends.triton_moe import backend
from rocmtune.core.backends.triton_moe.stack_kernels import StackMoe, moe_stack
from rocmtune.core.hardware import stacks
from rocmtune.core.reports import export_formats
from rocmtune.core.session.records import Discovery

LAYER = {"M": 48, "N": 128, "K": 256, "E": 6, "topk": 2, "dtype": "fp8", "variant": "block scales"}


def needs(stack):
    return pytest.mark.skipif(not stacks.is_installed(stack), reason=f"needs {stack}")


@pytest.mark.parametrize("name", [pytest.param(n, marks=needs(n)) for n in ("vllm", "sglang")])
def test_the_stack_loads_our_moe_file_and_keeps_its_choice_elsewhere(name, monkeypatch):
    import triton

    layer, stack = StackMoe.from_spec(LAYER | {"stack": name}), moe_stack(name)
    if name == "sglang" and not torch.cuda.is_available():
        monkeypatch.setattr(stack._configs, "get_device_name", lambda: "AMD Instinct MI300X")
    before = {m: stack.configs_today(layer, m) for m in range(1, 600)}
    environment = dataclasses.replace(amd_environment(triton=triton.__version__), stack=name)
    writer = new_session(Path("session"), [(48, 128, 256)], environment)
    facts = {"file": stack.file_name(layer), "today": backend.changes_with_tokens(layer)}
    writer.save(Discovery(target_id=1, consumer="moe_json", facts=json.loads(json.dumps(facts))))
    winner = add_trial(writer, 5, params={"BLOCK_SIZE_M": 32, "num_warps": 2}, pinned=True).params
    [line] = export_formats.write(writer.session, "moe", Path("out")).activation

    monkeypatch.setenv(*line.removeprefix("export ").split("="))
    stack._configs.get_moe_configs.cache_clear()
    for m, configs in before.items():
        assert stack.configs_today(layer, m) == (
            [winner] * len(configs) if 32 <= m <= 72 else configs
        )


@needs("sglang")
def test_sglangs_experts_take_what_we_pass(monkeypatch):
    layer, stack, calls = StackMoe.from_spec(LAYER), moe_stack("sglang"), []
    module = inspect.getmodule(stack._package.fused_experts)

    def launch(*arguments, **options):
        calls.append(stack._package.get_config())

    monkeypatch.setattr(module, "inplace_fused_experts", launch)
    inputs = layer.make_inputs(torch.Generator())
    assert stack.run(layer, inputs, {"BLOCK_SIZE_M": 32}).shape == layer.output_shape
    assert calls == [{"BLOCK_SIZE_M": 32}]
    assert stack._package.get_config() is None
