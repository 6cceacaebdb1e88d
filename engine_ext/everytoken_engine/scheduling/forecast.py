"""How long a step will take, learnt from those before it.

The card's time is a sum of seven terms: the weights, each decoded token, the context that those
attend to, each token of a prompt, each pair of such a token and one before it, a prompt's depth
alone, since a few tokens attend to a long context no quicker than hundreds do, and each token whose
logprobs are wanted. A Kalman filter follows the logarithms of their prices. So they stay positive,
errors are relative, and a price that was learnt at one depth is not unlearnt at another.

A step also takes no less than the host needs to launch it. That is `floors`' subject.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Where learning begins, in prompt tokens. The first step gives the scale.
_FIRST_PRICES = (150.0, 1.0, 1 / 2000, 1.0, 1 / 100_000, 1 / 500, 3.0)
# Two more numbers scale the prices of a token and a pair, in the large steps that nobody paces.
_ALL_PRICES = np.pad(np.ones((7, 7)), (0, 2))  # they move together with the machine's speed
_FIRST_DOUBT = _ALL_PRICES + np.diag([0.7, 0.7, 1.0, 0.7, 1.0, 1.0, 1.0, 0.25, 0.7]) ** 2
_DRIFT = _ALL_PRICES * 0.008**2 + np.diag([4, 4, 4, 12, 8, 8, 8, 4, 4]) ** 2 / 1e6
_NOISE = 0.06
_SURPRISE = 0.25  # an error that is believed only if it recurs
_SURPRISES_THAT_LAST = 3  # of slow steps, since a busy host spoils two in a row
_WORTH_OF_A_BOUND = 0.3


class Shape(NamedTuple):
    """What a step is made of."""

    decoding: int = 0  # tokens, with drafts
    context: int = 0  # of the requests that decode
    reading: int = 0  # tokens of prompts
    pairs: float = 0.0
    depths: int = 0  # of those prompts, summed
    scored: int = 0  # tokens of prompts that go through the output head too

    def with_read(self, *, offset: int, tokens: int, is_scored: bool = False) -> "Shape":
        return self._replace(
            reading=self.reading + tokens,
            pairs=self.pairs + tokens * (offset + tokens / 2),
            depths=self.depths + offset,
            scored=self.scored + tokens * is_scored,
        )

    @property
    def tokens(self) -> int:
        return self.decoding + self.reading


def tokens_within(room: float, *, offset: int, per_token: float, per_pair: float) -> int:
    """The most that can be read from that depth, at these prices."""
    if room <= 0:
        return 0
    first = per_token + per_pair * offset
    return int(2 * room / (first + math.sqrt(first**2 + 2 * per_pair * room)))


class Forecast:
    def __init__(self) -> None:
        self._logs = np.log([*_FIRST_PRICES, 1.0, 1.0])
        self._logs[:7] += math.log(1e-4)
        self._doubt = _FIRST_DOUBT.copy()
        self._prices: list[float] = np.exp(self._logs).tolist()
        self._has_scale = False
        self._surprises = {False: 0, True: 0}  # in a row, by whether the steps read

    def seconds(self, shape: Shape) -> float:
        return sum(self._terms(shape))

    def read_s(self, *, offset: int, tokens: int, is_scored: bool = False) -> float:
        per_token = self._token_s(is_scored) + self._prices[4] * (offset + tokens / 2)
        return self.depth_s(offset) + tokens * per_token

    def depth_s(self, offset: int) -> float:
        """What reading from that depth costs, however little is read."""
        return self._prices[5] * offset

    def tokens_in(self, seconds: float, *, offset: int, is_scored: bool = False) -> int:
        per_token, per_pair = self._token_s(is_scored), self._prices[4]
        room_s = seconds - self.depth_s(offset)
        return tokens_within(room_s, offset=offset, per_token=per_token, per_pair=per_pair)

    def learn(self, shape: Shape, seconds: float, *, is_paced: bool, is_bound: bool) -> None:
        """If `is_bound`, the card took at most that long."""
        terms = self._terms(shape)
        if not is_paced:
            terms[3:5] = terms[3] * self._prices[7], terms[4] * self._prices[8]
        error = math.log(seconds / sum(terms))
        if not self._has_scale:
            self._logs[:7] += error
            self._has_scale = not is_bound
        elif is_bound and error > 0:
            return
        else:
            slopes = np.array([*terms, *([0.0, 0.0] if is_paced else terms[3:5])]) / sum(terms)
            self._correct(slopes, error, reads=shape.reading > 0, is_bound=is_bound)
        self._prices = np.exp(self._logs).tolist()

    def _token_s(self, is_scored: bool) -> float:
        return self._prices[3] + self._prices[6] * is_scored

    def _terms(self, shape: Shape) -> list[float]:
        return [price * count for price, count in zip(self._prices, (1, *shape), strict=False)]

    def _correct(
        self, slopes: NDArray[np.float64], error: float, *, reads: bool, is_bound: bool
    ) -> None:
        # A price that no step shows would grow ever more doubtful.
        drifts = self._doubt.diagonal() < _FIRST_DOUBT.diagonal()
        self._doubt += _DRIFT * np.outer(drifts, drifts)
        side = 0 if abs(error) <= _SURPRISE else int(math.copysign(1, error))
        run = self._surprises[reads]
        self._surprises[reads] = run = run + side if run * side > 0 else side
        is_fluke = -2 < run < _SURPRISES_THAT_LAST and side != 0
        if is_fluke:  # perhaps a kernel was compiled, or the host was busy
            error = side * _SURPRISE / 2
        elif side:  # the engine has changed
            self._doubt += error**2 * np.diag(slopes)
        spread = self._doubt @ slopes
        gain = spread / (slopes @ spread + _NOISE**2)
        self._logs += np.clip(gain * error, -1.5, 1.5)
        if not is_fluke:
            self._doubt -= np.outer(gain, spread) * (_WORTH_OF_A_BOUND if is_bound else 1.0)
