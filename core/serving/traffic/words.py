"""Makes up text of a known length, whose words follow from numbers."""

import random
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
_LETTERS = (
    np.array([f" {word}".encode() for word in _WORDS]).view(np.uint8).reshape(len(_WORDS), -1)
)
"""Each row spells a word after a space, and is padded with zeros."""


@dataclass(frozen=True)
class TokenScale:
    """A token scale says how a server counts our random words, as learnt from its replies."""

    per_word: float = 1.0
    overhead: float = 0.0

    def words_for(self, tokens: int) -> int:
        return max(1, round((tokens - self.overhead) / self.per_word))


def scrambled(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns a hash of each number, with the constants of Vigna's SplitMix64."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def words_of(seeds: NDArray[np.uint64]) -> str:
    """Returns a word for each seed, after a space. An equal seed always gives the same word.

    A trace's prompt can have 100,000 words, and is written while other streams are being timed.
    """
    letters = _LETTERS[scrambled(seeds) % np.uint64(len(_WORDS))]
    text: str = letters[letters != 0].tobytes().decode()
    return text


def random_words(count: int, generator: random.Random) -> str:
    return " " + " ".join(generator.choices(_WORDS, k=count))
