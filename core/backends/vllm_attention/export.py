"""The flag that selects vLLM's attention back end, which is one choice for every shape."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.backends.export import Deployment, Pick, file_at
from rocmtune.core.session import attention_choice
from rocmtune.core.session.state import Session

CONSUMERS = (attention_choice.CONSUMER,)


def flag(session: Session, picks: Sequence[Pick], output: Path) -> Deployment:
    path = file_at(output, "attention.txt")
    choice = attention_choice.choose([p.standing for p in reversed(picks)], session.settings.margin)
    if choice.params is None:
        return Deployment({path: ""}, [], choice.doubts)
    words = f"--attention-backend {shlex.quote(str(choice.params['backend']))}"
    return Deployment({path: f"{words}\n"}, [f"# add to `vllm serve`: {words}"], choice.doubts)
