"""Which targets of a stack's session are discovered before they are tuned."""

import dataclasses
from pathlib import Path

from support.sessions import add_trial, amd_environment, new_session

from rocmtune.core.inputs.kernel_names import targets_named
from rocmtune.core.tuning.kernels.discovery import Discoveries


def test_a_stored_target_that_began_on_the_built_in_kernels_is_not_moved_to_the_stacks():
    environment = dataclasses.replace(amd_environment(), stack="sglang")
    writer = new_session(Path("session"), [], environment)
    begun, new = targets_named("attention:B=1,2,H=8,HKV=2,M=1,N=64,K=64")
    writer.save(begun, new)
    add_trial(writer, 12, target_id=begun.id, is_baseline=True, provider="torch")
    discoveries = Discoveries(writer, environment, recorder=None)
    assert [discoveries.is_due(target) for target in (begun, new)] == [False, True]
