"""Makes prompts that no server has seen before, so that its prefix cache cannot help."""

import random
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.serving.traffic.prompt_files import prompts_in

# Short, common words, which the usual tokenizers take as one token each after a space.
_WORDS = """
about above across act add after again age air all also among and animal answer any area arm army
around art ask back bad ball bank base bed before begin best better big bird black blood blue board
boat body book both box boy break bring brother build business but buy call can car care carry case
cause center change check child church city class clear close cold color come common company control
cost country course court cover cross cut dark data day dead deal death deep design develop direct
doctor dog door down draw dream drive drop during each early earth east easy eat edge effect end
energy enough even event ever every example eye face fact fall family far farm fast father fear feel
few field fight figure fill final find fine fire first fish five floor fly follow food foot force
form four free friend from front full game garden general get girl give glass gold good great green
ground group grow hair half hand happy hard have head health hear heart heat heavy help here high
history hold home hope horse hot hour house human idea image island job join just keep kind king
know land language large last late law lead learn leave left letter level life light line list
listen little live local long look lose love low machine main make man many market matter mean
measure meet member middle might mind minute miss model money month moon more morning most mother
mountain move music name nation nature near need never new news next night north note number ocean
offer office often oil old once open order other over page paper park part party pass past pay peace
people person picture piece place plan plant play point poor power present press price problem
program public pull question quick rain reach read ready real reason record red report rest result
rich right river road rock room round rule run safe same say school science sea season second see
sell send sense serve set ship short show side sign simple sister sit size skin sky sleep slow small
snow soft song soon sound south space speak special speed spring stand star start state stay step
still stone stop store story street strong study summer sun system table take talk team tell test
thing think three time today top town trade train tree true try turn two under unit use value view
voice wait walk wall war warm watch water wave way week weight west white whole wide wife wind
window winter woman wood word work world write year young
""".split()  # noqa: SIM905
_NONCE_WORDS = 6


@dataclass(frozen=True)
class TokenScale:
    """A token scale says how a server counts our random words, as learnt from its replies."""

    per_word: float = 1.0
    overhead: float = 0.0

    def words_for(self, tokens: int) -> int:
        return max(1, round((tokens - self.overhead) / self.per_word))


def random_words(count: int, generator: random.Random) -> str:
    return " " + " ".join(generator.choices(_WORDS, k=count))


def freshened(prompt: str, generator: random.Random) -> str:
    """Returns the prompt after a few random words, since a cache matches from the start."""
    return f"{random_words(_NONCE_WORDS, generator).strip()}\n{prompt}"


def read_prompts(path: Path) -> list[str]:
    """Returns the prompts of a text file, a table or JSON. Raises InputError if there are none."""
    found = prompts_in(read_text(path, unpack=True), path)
    if not (prompts := [prompt for prompt in found if prompt.strip()]):
        raise InputError(f"{path}: it holds no prompts")
    return prompts
