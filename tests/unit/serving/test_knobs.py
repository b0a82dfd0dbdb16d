"""What the catalogue makes of a command, a model, a GPU and a load, and what users add to it."""

import json
import re
from pathlib import Path

import pytest
from support.servers import command_of, model_folder

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.serving import layout_flags, space, template
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.knobs import conditions
from rocmtune.core.serving.run_config import describe

SIZES = "--compilation-config.cudagraph_capture_sizes"
AITER, ATTENTION = "VLLM_ROCM_USE_AITER", "--attention-backend"
SGLANG = "python -m sglang.launch_server --model-path"
ATOM = "python -m atom.entrypoints.openai_server --model"
DENSE_70B = {
    **{"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256},
    **{"num_hidden_layers": 80, "num_key_value_heads": 8},
}
SMALL_MOE = {
    **{"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144},
    **{"vocab_size": 50257, "num_hidden_layers": 16, "num_attention_heads": 32, "head_dim": 128},
    **{"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    "moe_intermediate_size": 768,
}
CHAT = {
    **{"prefix_tokens": 3000, "input_tokens": 1500, "length_spread": 0.66},
    **{"output_tokens": 96, "concurrency": 16},
}


def settled(text, part="mi300x", gpus=1, **tables):
    """Returns the command with its space, and that space as the samplers take it."""
    run = command_of(text, **tables).run
    context = space.context_on_part(run, PARTS[part], gpus)
    searched, _ = space.resolve(ServerCommand(run), context, None)
    command = ServerCommand(space.settled(run, context, searched))
    return command, space.search_space(command, gpus, context)


def choices_of(*arguments, **options):
    return settled(*arguments, **options)[1].choices


def real_text():
    Path("prompts.txt").write_text("What is a GPU?")
    return {"prompts": "prompts.txt"}


def test_graphs_that_cover_a_chats_new_tokens_come_first_for_a_small_model_with_experts():
    command, found = settled(f"vllm serve {model_folder(**SMALL_MOE)}", "h100", load=CHAT)
    first = found.suggestions[0]
    sizes = json.loads(first.value)
    assert first.setting == SIZES and "wait for the host" in first.why
    # Two of the load's longer prompts fit, and the shared prefix is not counted.
    assert 2400 < sizes[-1] < 3000 and {1, 2, 4, 8, 16} < set(sizes) and len(sizes) < 40
    assert command.deployed(first.changes).argv[-2:] == [SIZES, first.value]
    assert command.describe(first.changes) == f"graph_sizes=[1,2,...,{sizes[-1]}]"


@pytest.mark.parametrize(
    ("model", "flags", "load"),
    [
        (DENSE_70B, "", {}),
        (SMALL_MOE, "", {"input_tokens": 64, "concurrency": 16}),
        (SMALL_MOE, "", {"input_tokens": 30_000}),
        (SMALL_MOE, "-cc.cudagraph_capture_sizes=[1,8,8192]", {}),
        (SMALL_MOE, "--max-cudagraph-capture-size 256", {}),
    ],
    ids=["the GPU hides the host", "small steps", "huge steps", "covered", "another key is set"],
)
def test_graph_sizes_are_not_tried_where_they_cannot_matter(model, flags, load):
    assert SIZES in choices_of(f"vllm serve {model_folder(**SMALL_MOE)}")
    assert SIZES not in choices_of(f"vllm serve {model_folder(**model)} {flags}", load=load)


def test_the_operators_own_graph_sizes_and_other_keys_are_kept():
    own = {"cudagraph_capture_sizes": [1, 3, 600], "custom_ops": ["all"]}
    command, found = settled(["vllm", "serve", model_folder(**SMALL_MOE), "-cc", json.dumps(own)])
    changes = next(each.changes for each in found.suggestions if each.setting == SIZES)
    config = json.loads(command.deployed(changes).argv[-1])
    assert config["custom_ops"] == ["all"]
    assert config["cudagraph_capture_sizes"][:4] == [1, 3, 600, 640]


def test_no_launch_is_spent_on_a_default_or_on_a_limit_that_cannot_bind():
    text = f"vllm serve {model_folder(**SMALL_MOE)} --gpu-memory-utilization 0.8 --max-num-seqs 64"
    found = choices_of(text, "h100", load={"input_tokens": 200})
    assert found["--max-num-batched-tokens"] == (2048, 4096, 16384, "default")
    assert not {"--max-num-seqs", "--gpu-memory-utilization", "--async-scheduling"} & found.keys()
    crowded = choices_of(text, "h100", load={"input_tokens": 20_000, "concurrency": 100})
    assert crowded["--max-num-seqs"] == (64, 128)
    assert crowded["--gpu-memory-utilization"] == (0.8, 0.95)


def test_a_space_has_only_what_its_gpu_and_model_can_use():
    dense, moe = (
        f"vllm serve {model_folder(n, **f)}" for n, f in [("d", DENSE_70B), ("m", SMALL_MOE)]
    )
    assert not [name for name in choices_of(moe, "h100") if re.search("ROCM|AITER|HSA", name)]
    assert f"{AITER}_MOE" in choices_of(moe) and f"{AITER}_MOE" not in choices_of(dense)
    collectives = {"--enable-expert-parallel", "NCCL_MIN_NCHANNELS"}
    assert collectives <= choices_of(f"{moe} -tp 2", gpus=2).keys()
    assert not collectives & choices_of(moe).keys()


def test_a_change_brings_what_it_needs_and_is_invalid_without_it():
    command, found = settled(f"vllm serve {model_folder(**DENSE_70B)}")
    shuffle = {"VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": 1}
    assert not found.is_valid(found.baseline | shuffle)
    reached = command.changes(found.reached(found.baseline, shuffle))
    assert reached == shuffle | {ATTENTION: "ROCM_AITER_FA", AITER: 1}


def test_the_baselines_own_settings_keep_what_they_need_but_are_never_refused():
    text = f"vllm serve {model_folder()} {ATTENTION} ROCM_AITER_FA"
    _, found = settled(f"{AITER}=1 {text}")
    assert not found.is_valid({AITER: 0}) and found.is_valid({AITER: 0, ATTENTION: "TRITON_ATTN"})
    _, found = settled(text)
    assert found.is_valid({"--block-size": 64})
    assert not found.is_valid({ATTENTION: "ROCM_AITER_UNIFIED_ATTN"})


def test_what_the_operator_lists_is_tried_as_it_is_and_replaces_the_catalogues_values():
    listed = {f"{AITER}_LINEAR": [0], "--compilation-config": ['{"mode":0}']}
    tables = {"space": listed, "search": {"default_space": True}}
    _, found = settled(f"vllm serve {model_folder(**SMALL_MOE)}", **tables)
    assert found.is_valid(found.baseline | {f"{AITER}_LINEAR": 0})
    assert [name for name in found.choices if "compilation" in name] == ["--compilation-config"]


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("vllm serve", "config.method mtp --speculative-config.num_speculative_tokens 2"),
        (SGLANG, "--speculative-algorithm NEXTN"),
        (ATOM, "--method mtp --num-speculative-tokens 3"),
    ],
)
def test_a_model_that_can_draft_is_tried_with_drafts_on_real_text_alone(program, words):
    text = f"{program} {model_folder(num_nextn_predict_layers=1)}"
    assert not [name for name in choices_of(text) if re.search("spec|method", name)]
    command, found = settled(text, load=real_text())
    drafts = next(each for each in found.suggestions if "draft tokens" in each.why)
    point = found.reached(found.baseline, drafts.changes)
    assert words in command.deployed(point).as_text()
    assert command.by_role(point)["speculative"] != "default" and not command.lossy_changes(point)
    assert layout_flags.layout_of(command, point).draft_tokens > 1
    assert command.short_names["draft_tokens"] in found.choices


def test_sglangs_three_sizes_of_a_draft_change_together():
    sizes = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
    text = f"{SGLANG} {model_folder()} --speculative-algorithm EAGLE {sizes}"
    command, found = settled(text, load=real_text())
    point = found.reached(found.baseline, {"--speculative-num-steps": 1})
    assert command.changes(point) == {
        "--speculative-num-steps": 1,
        "--speculative-num-draft-tokens": 2,
    }


@pytest.mark.parametrize(
    ("program", "flag"),
    [
        ("vllm serve", "--no-enable-prefix-caching"),
        (SGLANG, "--disable-radix-cache"),
        (ATOM, "--no-enable_prefix_caching"),
    ],
)
def test_the_prefix_cache_is_turned_on_for_traffic_that_reuses_prefixes(program, flag):
    text = f"{program} {model_folder()} {flag}"
    command, found = settled(text, load=CHAT)
    assert flag not in command.deployed(found.suggestions[0].changes).argv
    assert found.suggestions[0].setting not in choices_of(text)


def test_lossy_knobs_are_searched_only_where_they_are_allowed():
    text = f"vllm serve {model_folder(**DENSE_70B)} -tp 2"
    exact = choices_of(text, gpus=2)
    command, found = settled(text, gpus=2, search={"allow_lossy": True})
    added = found.choices.keys() - exact.keys()
    assert {"--quantization", "--kv-cache-dtype", "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"} <= added
    assert command.lossy_changes({"--kv-cache-dtype": "fp8"})
    assert not any(command.lossy_changes({n: v}) for n, values in exact.items() for v in values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("experts", True),
        ("not aiter", True),
        ("arch = gfx942|gfx950", True),
        ("arch != gfx942", False),
        ("tp > 8 or --budget >= 32000", True),
        ("3 divides tp", None),
        ("ep divides tp", False),
        ("unknown > 1", None),
        ("unknown or experts", True),
    ],
)
def test_a_condition_is_true_false_or_not_known(text, expected):
    values = {"experts": True, "aiter": "False", "arch": "gfx942", "tp": 8, "ep": 3}
    assert conditions.parse(text).holds((values | {"--budget": "32k"}).get) is expected


def with_knobs(text, **options):
    Path("mine.toml").write_text(text)
    return settled(f"vllm serve {model_folder()}", search={"knobs": "mine.toml"}, **options)


def test_a_users_file_adds_changes_and_removes_knobs_and_is_not_needed_again():
    command, found = with_knobs(
        '[[knob]]\nname = "MY_FUSION"\nlabel = "fusion"\nvalues = true\ngain = 0.5\nwhy = "ours"\n'
        '[[knob]]\nname = "MY_ROUNDING"\nvalues = [1]\nlossy = true\n'
        '[[knob]]\nname = "attention"\nvalues = ["ROCM_AITER_FA"]\n'
        '[[knob]]\nname = "--cudagraph-capture-sizes"\nvalues = []\n'
    )
    Path("mine.toml").unlink()
    first = found.suggestions[0]
    assert (command.describe(first.changes), first.why) == ("fusion=1", "ours")
    assert found.choices[ATTENTION] == ("default", "ROCM_AITER_FA")
    assert not found.is_valid({ATTENTION: "ROCM_AITER_FA"})
    assert not {SIZES, "MY_ROUNDING"} & found.choices.keys()
    stored = type(command.run).model_validate_json(command.run.model_dump_json())
    assert ServerCommand(stored).lossy_changes({"MY_ROUNDING": 1})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("values = [1]", "a knob needs a name"),
        ('name = "A"\nvalue = [1]', "there is no key 'value'; did you mean values?"),
        ('name = "A"\nvalues = [[1]]', "values: takes numbers, strings or booleans"),
        ('name = "A"\ngain = "5%"', "gain: should be a valid number"),
        ('name = "A"\nwhere = "tp >> 1"', "'tp >> 1' is not a condition"),
        ('name = "A"\nwhere = "expert"', "a condition names 'expert'; did you mean experts?"),
        ('name = "A"\nneeds = "experts"', "experts is not a setting, so it belongs under where"),
        ('name = "A"\nvalues = "$token_budget"', "no values are called $token_budget"),
        ('name = "A"\nlabel = "tp"', "the label tp already has a meaning"),
        ('name = "tp"\nvalues = [0]', "tp takes whole numbers from 1"),
        ('name = "--port"\nvalues = [1]', "--port cannot be tuned"),
        ('name = "A"\nvalues = "redis://u:hunter2@h"', "a value of A holds a secret"),
        ('name = "FIRST"', "FIRST has two entries"),
    ],
)
def test_a_mistake_in_a_users_file_is_explained_with_its_line(entry, message):
    with pytest.raises(InputError, match=f"mine.toml, line 4: {re.escape(message)}"):
        with_knobs(f'[[knob]]\nname = "FIRST"\n\n[[knob]]\n{entry}\n')


def test_a_new_run_file_names_the_users_knobs_and_its_comments_can_be_turned_on():
    Path("mine.toml").write_text('[[knob]]\nname = "MY_FUSION"\nvalues = [1]\n')
    server = {"command": f"vllm serve {model_folder(**SMALL_MOE)} -tp 2"}
    search = {"knobs": "mine.toml", "allow_lossy": True}
    template.write(Path("run.toml"), {"server": server, "search": search})
    head, table, comments = Path("run.toml").read_text().partition("[space]\n")
    Path("run.toml").write_text(head + table + re.sub(r"(?m)^# (\S+ = \[)", r"\1", comments))
    assert {"MY_FUSION", SIZES, AITER} < describe(Path("run.toml"), {}).run.space.keys()
