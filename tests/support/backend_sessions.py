"""Builders of sessions in which one backend's candidates already have their verdicts."""

import dataclasses
from pathlib import Path

from support.sessions import add_trial, add_verdict, amd_environment, new_session

from rocmtune.core.session.records import Discovery

VALIDATORS = {"PT_VERSION": "2.11.0", "GCN_ARCH_NAME": "gfx942:sramecc+:xnack-"}


def session_of(consumer, provider, *cases, stack="vllm", name="session"):
    """Each case is M, the rival's parameters, its verdict, and the fields of the discovery."""
    environment = dataclasses.replace(amd_environment(), stack=stack)
    writer = new_session(Path(name), [(m, 64, 128) for m, *_ in cases], environment)
    for target in writer.session.targets.values() if consumer.endswith("_attention") else ():
        target.spec |= {"B": 4, "H": 8, "HKV": 2, "causal": True}
        writer.save(target)
    for number, (_, params, outcome, found) in enumerate(cases, start=1):
        writer.save(Discovery(target_id=number, consumer=consumer, **found))
        add_trial(writer, 12, 12, target_id=number, is_baseline=True)
        time_us = 20 if outcome == "slower" else 10
        rival = add_trial(
            writer, time_us, time_us, target_id=number, provider=provider, params=params
        )
        if outcome:
            add_verdict(writer, rival, outcome)
    return writer


def tunable(m, outcome, base=None):
    signature = f"GemmTunableOp_BFloat16_TN,tn_64_{m}_128_ld_128_128_64"
    found = {"spec": {"table": signature}, "facts": {"validators": VALIDATORS, "base": base}}
    return m, {"solution": f"Gemm_Hipblaslt_{m}"}, outcome, found
