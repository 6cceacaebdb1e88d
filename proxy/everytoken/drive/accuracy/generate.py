"""Retrieval and aggregation samples in the manner of RULER, from a length and a seed.

No tokenizer is asked, so that every endpoint gets the same prompts. Stored results pair by what is
generated here: a change to it needs a new option, not an edit.
"""

from collections.abc import Callable
from random import Random

from everytoken.drive.accuracy.tasks import GeneratedSample, Sample

SHORTEST = 512

# Each is one token in common tokenizers, which is what makes the length predictable.
_NOUNS = """
apple arm army bag ball bank basket beach bear bed bell bird board boat bone book bottle box bread
brick bridge brush cake camera candle car card castle cat chain chair cheese church circle city
clock cloud coat coffee coin corn cotton cow crown cup desert desk doctor dog door dress drum eagle
egg engine farm fence field finger fire fish flag floor flower forest fox frog fruit garden gate
glass goat gold grain grass hammer hat hill honey horse hotel house ice ink iron island jacket
kitchen king knife ladder lake lamp leaf lemon letter library lion map market milk mirror monkey
moon mountain mouse museum nail needle nest ocean office oil onion orange oven paint paper park
pencil pepper piano pig pipe plane plate pocket pond potato queen rabbit radio rain rice ring river
road rock roof rope salt sand school seed shadow sheep shell ship shirt shoe silver snake snow soap
soldier soup spider spoon star station stone storm street sugar sun sword table tea teacher tent
ticket tiger tower train tree truck valley village wall wheel window wolf wood wool
""".split()  # noqa: SIM905
_ADJECTIVES = """
black blue bright brown calm clean cold dark deep dry empty green heavy large little narrow new old
plain quiet red round small soft tall warm wet white wide yellow
""".split()  # noqa: SIM905
_PLACES = ("beside", "behind", "under", "near", "above", "inside")

_FRAME_TOKENS = 110  # the instructions, and a chat template
_FILLER_TOKENS, _NEEDLE_TOKENS, _LISTED_WORD_TOKENS = 9, 16, 2
_FILLERS_PER_NEEDLE = 20
_MOST_NEEDLES = 2000
_COMMON_WORDS, _COMMON_SHARE, _COMMON_TO_RARE = 10, 0.3, 6


def _filler(random: Random) -> str:
    one, other = (f"{random.choice(_ADJECTIVES)} {random.choice(_NOUNS)}" for _ in range(2))
    return f"The {one} is {random.choice(_PLACES)} the {other}."


def _retrieval(random: Random, tokens: int, depth: float) -> Sample:
    """One code among look-alikes, at `depth` of the way through the text."""
    block_tokens = _FILLERS_PER_NEEDLE * _FILLER_TOKENS + _NEEDLE_TOKENS
    count = min(max(2, tokens // block_tokens), _MOST_NEEDLES)
    keys = random.sample([f"{a} {noun}" for a in _ADJECTIVES for noun in _NOUNS], count)
    codes = random.sample(range(1_000_000, 10_000_000), count)
    needles = [f"The code of the {k} is {code}." for k, code in zip(keys, codes, strict=True)]
    text = [_filler(random) for _ in range((tokens - count * _NEEDLE_TOKENS) // _FILLER_TOKENS)]
    for needle in needles[1:]:
        text.insert(random.randrange(len(text)), needle)
    text.insert(round(depth * len(text)), needles[0])
    prompt = (
        f"Some things in this text have a code.\n\n{' '.join(text)}\n\n"
        f"What is the code of the {keys[0]}? Reply with the number alone."
    )
    return GeneratedSample(prompt, [str(codes[0])])


def _aggregation(random: Random, tokens: int, depth: float) -> Sample:
    """A shuffled list in which ten words are several times as frequent as any other."""
    count = tokens // _LISTED_WORD_TOKENS
    words = random.sample(_NOUNS, len(_NOUNS))
    common, rare = words[:_COMMON_WORDS], words[_COMMON_WORDS:]
    listed = common * max(_COMMON_TO_RARE, round(count * _COMMON_SHARE / _COMMON_WORDS))
    listed += [rare[index % len(rare)] for index in range(count - len(listed))]
    random.shuffle(listed)
    prompt = (
        f"In this list, {_COMMON_WORDS} words occur far more often than the others.\n\n"
        f"{', '.join(listed)}\n\n"
        f"Which {_COMMON_WORDS} words occur most often? Reply with a JSON list of them alone."
    )
    return GeneratedSample(prompt, common)


GENERATORS: dict[str, Callable[[Random, int, float], Sample]] = {
    "retrieval": _retrieval,
    "aggregation": _aggregation,
}


def generate(task: str, *, length: int, count: int, seed: int) -> list[Sample]:
    """Prompts of about `length` tokens. A larger `count` begins with the same samples."""
    samples = []
    for index in range(count):
        # Steps of the golden ratio spread any number of depths evenly.
        depth = (0.5 + index * 0.6180339887) % 1
        random = Random(f"{task}/{length}/{seed}/{index}")
        samples.append(GENERATORS[task](random, length - _FRAME_TOKENS, depth))
    return samples
