"""What every serving framework's adapter must keep to, including one from outside the tree."""

import itertools
import json
from dataclasses import replace

import pytest
from support.paths import INPUTS
from support.servers import command_of, model_folder

from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.serving import adapters, argv, drop_in, space
from rocmtune.core.serving.adapters.adapter import ROLES, Adapter, Profiler
from rocmtune.core.session.server_run import ModelTraits

OUTSIDER = Adapter(
    name="outsider",
    title="Outsider",
    marker=r"(.*/)?outsider-serve",
    program=("outsider-serve", "--model"),
    port_flag="--listen-port",
    roles={"tp": "--shards", "max_seqs": "--slots"},
    aliases={"-s": "--slots"},
    default_capacities={"max_seqs": 1},
    profilers=(Profiler(lambda folder: {"--traces": folder}),),
    catalogue=str(INPUTS / "knobs.toml"),
)


@pytest.fixture(params=[*adapters.ADAPTERS.values(), OUTSIDER], ids=lambda each: each.name)
def adapter(request, monkeypatch):
    monkeypatch.setitem(adapters.ADAPTERS, request.param.name, request.param)
    return request.param


def usual_command(adapter, *arguments):
    program = adapter.program or ("serve", "--port", "{port}", "--model")
    return command_of(["numactl", "-l", *program, model_folder(), *arguments])


def contexts_for(command):
    """Yields CPUs, NVIDIA GPUs and AMD GPUs, each with a dense model and with every trait."""
    node = space.context_on_part(command.run, PARTS["mi355x"], 8)
    machines = [node, replace(node, gpu="nvidia", arch="sm_90"), replace(node, gpus=1)]
    machines.append(replace(node, gpus=1, gpu="none", arch="x86_64"))
    rich = ModelTraits(has_experts=True, has_latent_attention=True, has_draft_layers=True)
    real_text = node.traffic.model_copy(update={"prompts": "prompts.txt"})
    for machine, traits in itertools.product(machines, (ModelTraits(), rich)):
        yield replace(machine, traits=traits, traffic=real_text)


def test_its_usual_command_is_recognised_behind_a_wrapper(adapter):
    command = usual_command(adapter)
    assert command.adapter is adapter and command.run.framework == adapter.name
    assert command.run.model == "./model"


def test_the_baseline_is_deployed_as_it_was_given(adapter):
    command = usual_command(adapter, "--unknown-flag", "7")
    assert command.deployed({}).argv == list(command.run.command)
    assert command.applied({}) == {} and space.why_invalid(command, {}, 1) is None


def test_it_is_measured_on_loopback_and_on_the_port_that_it_is_given(adapter):
    public = ["--host", "0.0.0.0", adapter.port_flag, "80"]
    command = usual_command(adapter, *(public if adapter.program else ["--host", "{host}"]))
    words = command.measured({}, 20001, 20002).argv
    assert command.dialect.value_of(words, "--host") == "127.0.0.1"
    assert command.dialect.value_of(words, adapter.port_flag) == 20001
    assert not {"0.0.0.0", "80"} & set(words)


def test_it_speaks_only_of_common_roles_and_of_those_that_it_fills(adapter):
    assert adapter.roles.keys() <= set(ROLES)
    assert len(set(adapter.roles.values())) == len(adapter.roles)
    named = [*adapter.role_values, *adapter.default_capacities]
    assert set(named) <= adapter.roles.keys()
    assert {each.role for each in adapter.capacity_reports} <= set(ROLES)
    assert adapter.start_time_out is None or adapter.start_time_out[0] in adapter.time_outs


def test_each_role_is_read_back_as_it_was_set(adapter):
    command = usual_command(adapter)
    for role, setting in adapter.roles.items():
        assert command.setting_named(role) == setting
        value = True if setting in adapter.switches else 4096 if role == "context" else 2
        deployed = command.deployed({setting: value})
        again = command_of(deployed.argv, server={"env": deployed.env})
        assert again.by_role({})[role] == value


def test_each_alias_stands_for_a_flag_that_is_spelt_in_full(adapter):
    for alias, flag in adapter.aliases.items():
        assert adapter.dialect.canonical(alias) == adapter.dialect.canonical(flag) == flag


def test_its_default_space_holds_the_baseline_and_nothing_lossy(adapter):
    command = usual_command(adapter)
    for context in contexts_for(command):
        choices, _ = space.resolve(command, context, None)
        assert bool(choices) == bool(adapter.roles)
        for setting, values in choices.items():
            assert command.baseline_value(setting) in values and len(values) > 1
            space.check_values(command, setting, values)
            assert not any(command.lossy_changes({setting: value}) for value in values)


def test_its_profilers_name_the_folder_and_change_no_answers(adapter):
    command = usual_command(adapter)
    for profiler in adapter.profilers:
        settings = profiler.settings("/traces")
        assert all(argv.is_flag(name) or argv.is_variable(name) for name in settings)
        assert "/traces" in command.deployed(settings).as_text()
        assert not command.lossy_changes({**settings, **adapter.without_graphs})
        json.dumps(profiler.request)


def test_a_single_request_can_have_the_whole_context(adapter):
    flag = adapter.roles.get("context")
    command = usual_command(adapter, *([flag, "4096"] if flag else []))
    assert drop_in.stated_context(command) == (4096 if flag else None)


def test_an_ordinary_error_is_not_put_down_to_chance(adapter):
    assert not any(map(adapter.tells_of_a_broken_character, (None, "", "HTTP 500: engine dead")))
    for text in adapter.broken_character_errors:
        assert adapter.tells_of_a_broken_character(f"the stream reported: {text} 12")
