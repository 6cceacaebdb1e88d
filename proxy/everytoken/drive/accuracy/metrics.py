"""Each task's score for one answer, from 0 to 1."""

import json
import re
import string
import unicodedata
from collections import Counter

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_BULLET = re.compile(r"(?m)(?:^\s*[-*\u2022]|(?<!\S)\d{1,2}[.)])\s+")
_SEPARATOR = re.compile(r"[,;\n\u3001]")
_DECORATION = " \t\r.*`'\"[]"


def _f1(shared: int, predicted: int, expected: int) -> float:
    return 2 * shared / (predicted + expected) if shared else 0.0


def _bag(text: str) -> Counter[str]:
    return Counter(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def token_f1(prediction: str, references: list[str]) -> float:
    """Word overlap without case, punctuation or articles, against the closest reference."""
    words = _bag(prediction)
    bags = map(_bag, references)
    return max(_f1((words & bag).total(), words.total(), bag.total()) for bag in bags)


def _sentences(text: str) -> list[list[str]]:
    # A blank between two full stops counts as one empty word, as it does in published scores.
    return [piece.split() or [""] for piece in text.split(".") if piece]


def _common_words(reference: list[str], prediction: list[str]) -> set[str]:
    """The words of a longest common subsequence. A tie gives up a word of the prediction."""
    lengths = [[0] * (len(prediction) + 1)]
    for word in reference:
        above, row = lengths[-1], [0]
        for column, other in enumerate(prediction):
            row.append(above[column] + 1 if word == other else max(above[column + 1], row[-1]))
        lengths.append(row)
    words = set()
    line, column = len(reference), len(prediction)
    while lengths[line][column]:
        if reference[line - 1] == prediction[column - 1]:
            words.add(reference[line - 1])
            line, column = line - 1, column - 1
        elif lengths[line - 1][column] > lengths[line][column - 1]:
            line -= 1
        else:
            column -= 1
    return words


def rouge_l(prediction: str, references: list[str]) -> float:
    """Summary-level ROUGE-L over distinct words, the variant that LongBench reports."""
    predicted = _sentences(prediction)
    best = 0.0
    for expected in map(_sentences, references):
        shared = {word for e in expected for p in predicted for word in _common_words(e, p)}
        sizes = (len({word for words in text for word in words}) for text in (predicted, expected))
        best = max(best, _f1(len(shared), *sizes))
    return best


def _plain(item: str) -> str:
    return unicodedata.normalize("NFKC", item).strip(_DECORATION)


def listed_items(text: str) -> list[str]:
    """The items of an answer, written as a JSON list or with commas, lines or bullets."""
    text = unicodedata.normalize("NFKC", text)  # for wide commas and no-break spaces
    try:
        items = [str(item) for item in json.loads(text[text.index("[") : text.rindex("]") + 1])]
    except (ValueError, RecursionError):
        items = _SEPARATOR.split(_BULLET.sub("\n", text))
    return [item for item in map(_plain, items) if item]


def same_multiset(prediction: str, expected: list[str]) -> float:
    """1 if the answer lists exactly the expected items, in any order."""
    wanted = [_plain(item).casefold() for item in expected]
    given = [item.casefold() for item in listed_items(prediction)]
    if all(item.isdecimal() for item in wanted):  # words around a number do not make it wrong
        given = re.findall(r"\d+", " ".join(given))
    return float(Counter(given) == Counter(wanted))


def is_strict_match(prediction: str, expected: list[str]) -> bool:
    """`same_multiset` as the contest scores it: with case, and with no number taken out of text."""
    return Counter(listed_items(prediction)) == Counter(map(_plain, expected))


def substring_recall(prediction: str, expected: list[str]) -> float:
    """RULER's score: the share of the expected items that occur in the answer, in any case."""
    text = prediction.lower()
    return sum(item.lower() in text for item in expected) / len(expected)
