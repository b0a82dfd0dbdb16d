"""No space holds a layout whose weights are more than a GPU has."""

import pytest
from support.estimates import HUGE, SPARSE, folder_of
from support.servers import command_of

from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand

TP, PP = "--tensor-parallel-size", "--pipeline-parallel-size"
# Each of these has about 650 GB of weights, and an MI300X has 206 GB.
EXPERTS = SPARSE | {"num_local_experts": 400}


def settled(config, arguments="-tp 8", program="vllm serve", **wanted):
    command = command_of(
        f"{program} {folder_of(config)} {arguments}",
        search={"default_space": False},
        space={"tp": [1, 2, 4, 8], **wanted},
    )
    context = space.context_on_part(command.run, PARTS["mi300x"], 8)
    choices, notes = space.resolve(command, context, None)
    return ServerCommand(space.settled(command.run, context, choices)), choices, notes


def test_a_size_that_cannot_fit_is_left_out_with_its_cause():
    _, choices, notes = settled(HUGE)
    assert choices[TP] == (4, 8)
    assert "tp=2 is not tried: its weights take 326 GB on each GPU, which has 206 GB" in notes


def test_a_size_that_fits_only_beside_another_setting_is_tried_only_with_it():
    command, choices, _ = settled(HUGE, pp=[2])
    assert choices[TP] == (2, 4, 8)
    is_valid = space.search_space(command, 8).is_valid
    assert is_valid({TP: 2, PP: 2}) and not is_valid({TP: 2, PP: 1})


def test_replicas_that_share_the_experts_fit_where_independent_ones_do_not():
    assert settled(EXPERTS)[1][TP] == (1, 2, 4, 8)
    assert settled(EXPERTS, "--tp 8", "python3 -m sglang.launch_server --model-path")[1][TP] == (
        4,
        8,
    )


@pytest.mark.parametrize(
    ("arguments", "smallest"),
    [
        ("-tp 8 --quantization fp8", 2),
        ("-tp 8 --cpu-offload-gb 500", 1),
        ("-tp 2", 1),  # It runs, so its weights are narrower than its config says.
    ],
)
def test_a_command_that_holds_less_than_its_config_says_is_believed(arguments, smallest):
    assert settled(HUGE, arguments)[1][TP][0] == smallest
