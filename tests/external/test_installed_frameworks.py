"""Every value of every default space, through the frameworks' own argument parsers.

Each skips unless its framework can be imported, as it can in that framework's container.
"""

import argparse
import importlib.util
from pathlib import Path

import pytest
from support.planned_commands import planned_arguments
from support.servers import command_of, model_folder

from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.serving import space
from rocmtune.core.serving.help_text import Help


def vllm_parser():
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def sglang_parser():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def atom_parser():
    """It is built inside main(), which is left as soon as it parses."""
    from atom.entrypoints.openai import api_server

    def leave(parser):
        raise StopIteration(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration) as left:
        patch.setattr(argparse.ArgumentParser, "parse_args", leave)
        api_server.main()
    return left.value.value


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
@pytest.mark.parametrize(
    "traits", [{}, {"num_experts": 8, "kv_lora_rank": 8, "num_nextn_predict_layers": 1}]
)
def test_the_frameworks_parser_takes_every_command(framework, traits):
    spec = importlib.util.find_spec(framework)
    if spec is None:
        pytest.skip(f"{framework} is not installed")
    parser = globals()[f"{framework}_parser"]()
    Path("prompts.txt").write_text("a prompt")
    command = command_of(
        None,
        server={"framework": framework, "model": model_folder(**traits), "gpus": 8},
        load={"prompts": "prompts.txt"},
        search={"allow_lossy": True},
        space={"pp": [2], "dp": [2], "context": [4096], "block_size": [64], "kv_dtype": ["bf16"]},
    )
    server_help = Help.parse(argparse.ArgumentParser.format_help(parser), command.dialect)
    situation = space.context_on_part(command.run, PARTS["mi355x"], 8)
    space.resolve(command, situation, server_help)
    defaults = space.defaults(command.run, situation)

    def parsed(params):
        invocation = command.measured(params, 1234, 1235)
        return vars(parser.parse_args(invocation.argv[len(command.program) :]))

    baseline = parsed({})
    assert (baseline["host"], baseline.get("server_port", baseline["port"])) == ("127.0.0.1", 1234)
    source = "".join(
        file.read_text()
        for folder in spec.submodule_search_locations
        for file in Path(folder).rglob("*.py")
    )
    for setting, values in [*defaults.items(), *command.run.space.items()]:
        if setting.startswith("-"):
            assert not any(server_help.rejection_reason(setting, value) for value in values)
            results = [parsed({setting: value}) for value in values]
            assert setting.startswith("--kv") or any(each != baseline for each in results), setting
        else:
            # The libraries under the framework read the other variables.
            assert setting in source or not setting.startswith(command.adapter.env_prefixes)


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
def test_the_frameworks_parser_takes_every_planned_server(framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    parser, (servers, _) = globals()[f"{framework}_parser"](), planned_arguments(framework)
    parsed = [vars(parser.parse_args(arguments)) for arguments in servers]
    assert {each["trust_remote_code"] for each in parsed} == {True, False}


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
def test_the_routers_parser_takes_every_planned_router(framework):
    launcher = pytest.importorskip(f"{framework}_router.launch_router")
    parsed = [launcher.parse_router_args(each) for each in planned_arguments(framework)[1]]
    assert any(each.worker_urls for each in parsed) and any(each.decode_urls for each in parsed)
    assert all(each.worker_urls or (each.prefill_urls and each.decode_urls) for each in parsed)
