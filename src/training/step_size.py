"""The default learning rate: as high as keeps an update's effect on the model's predictions under a ceiling.

Now and then an update is tried on a few examples, the probe. Its effect is the largest change of a log-probability in
each of their answers, since one token may decide an answer and a mean over tokens would hide it.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from src.devices import gather

Predictions = Sequence[Tensor]  # for each of this process's answers: its tokens' log-probabilities, or its score
Probe = Callable[[], Predictions]
Trial = Callable[[float], float]  # from a learning rate to the nats by which the update would move the probe

# Updates' noise adds up like a random walk, so a run of n updates gets a ceiling of 1 / sqrt(n) for each.
# Beyond the upper end, the schedule's decay and the loss itself keep the noise from adding up.
FEWEST_UPDATES = 8
MOST_UPDATES = 512
# A usual update moves the predictions no more than rounding in bf16 does, so a trial magnifies it to at least this.
TRIAL_NATS = 1.5
TRIAL_OVER_NOISE = 3
NOISE_TRIAL = 1e-3  # a trial this much smaller than the real one shows nothing but rounding
MOST_NOISE = 5.0  # nats. More is an overshoot even of the smaller trial
SATURATED = 3  # a trial this many times above its aim no longer grows with the rate, and is repeated smaller
MOST_SHRINKING = SATURATED**2  # of the rate, from one trial to its repeat
MOST_TRIALS = 3
LEAST_EFFECT_SHARE = 0.5  # of a trial's reading: at least this much counts as effect, and not as noise
OVERFLOW_NATS = 100.0  # what a prediction that is no longer finite counts as
FIRST_GUESS_SHARE = 0.1  # of the model's usual rate
START_SHARE = 0.5  # of the rate that the first trial allows
LAST_TRIAL_SHARE = 0.9  # of the updates: a later one would have too few left to act on
QUIET_SHARE = 0.25  # an update with less than this share of the run's mean signal never raises the rate


class StepLimit(NamedTuple):
    """A recipe's part in the default rate."""

    nats: float  # the ceiling of an update, times the root of the run's updates
    interval: int  # updates between trials, after those at 1, 2, 4 and so on. It keeps their cost under 5%
    growth: float  # of the rate, at most, from one trial to the next
    headroom: float = 1.0  # the highest rate, as a multiple of the model's usual rate


def nats_between(before: Predictions, after: Predictions) -> float:
    """The root mean square, over the answers of all processes, of each one's largest change."""
    changes = []
    for old, new in zip(before, after, strict=True):
        largest = (new - old).abs().max()
        changes.append(largest.nan_to_num(nan=OVERFLOW_NATS, posinf=OVERFLOW_NATS).item())
    changes = gather(changes)
    return math.hypot(*changes) / math.sqrt(max(len(changes), 1))


@dataclass
class RateState:
    peak: float  # the rate before the schedule
    noise: float = 0.0  # the nats by which rounding alone moves the probe
    updates: int = 0
    signal_sum: float = 0.0


class StepSize:
    """The peak learning rate. With a `fixed` one, nothing is measured."""

    def __init__(self, fixed: float | None, usual: float, limit: StepLimit, updates: int) -> None:
        """`fixed` is --lr, `usual` is a high rate for this model's shape, and `updates` counts the run's updates."""
        self.is_fixed = fixed is not None
        self.highest = limit.headroom * usual
        self.limit = limit
        self.planned_updates = updates
        counted_updates = min(max(updates, FEWEST_UPDATES), MOST_UPDATES)
        self.ceiling = limit.nats / math.sqrt(counted_updates)
        self.now = RateState(peak=fixed or FIRST_GUESS_SHARE * usual)

    def after_update(self, signal: float, start_trials: Callable[[], Trial]) -> None:
        """Adjusts the peak rate if a trial is due.

        `signal` says how much the update had to learn from, in any unit: its gradient norm, say, or the rewards'
        spread. `start_trials` runs the probe on the weights from before the update, and returns the function that
        tries the update at any rate. That costs a forward pass, so it is called only if a trial is due.
        """
        if self.is_fixed or not signal:
            return
        now = self.now
        now.updates += 1
        now.signal_sum += signal
        if not self.is_trial_due():
            return

        with torch.no_grad():
            allowed = self.allowed_rate(start_trials())
        if now.updates == 1:
            now.peak = START_SHARE * allowed
        elif signal < QUIET_SHARE * now.signal_sum / now.updates:
            now.peak = min(allowed, now.peak)
        else:
            now.peak = min(allowed, self.limit.growth * now.peak)

    def is_trial_due(self) -> bool:
        updates = self.now.updates
        interval = self.limit.interval
        is_power_of_two = updates.bit_count() == 1
        is_early = updates < interval and is_power_of_two
        is_on_schedule = is_early or updates % interval == 0
        return updates == 1 or (is_on_schedule and updates <= LAST_TRIAL_SHARE * self.planned_updates)

    def allowed_rate(self, trial: Trial) -> float:
        """The rate at which the update under trial would reach the ceiling."""
        now = self.now
        aim = max(TRIAL_NATS, TRIAL_OVER_NOISE * now.noise, self.ceiling)
        # The effect is taken to be proportional to the rate, and to be about the ceiling at the present peak.
        # So this rate should move the probe by `aim` nats, clear of the noise. The reading is scaled back at the end.
        rate = now.peak * aim / self.ceiling
        nats = trial(rate)
        # The noise is measured at the first update, and again after a high reading, which may be only rounding.
        if nats > aim or now.updates == 1:
            now.noise = min(trial(NOISE_TRIAL * rate), MOST_NOISE)
        # A reading far above the aim is no longer proportional to the rate, so the trial is repeated at a lower one.
        for _ in range(MOST_TRIALS - 1):
            aim = max(aim, TRIAL_OVER_NOISE * now.noise)
            if nats <= SATURATED * aim:
                break
            rate /= min(nats / aim, MOST_SHRINKING)
            nats = trial(rate)

        # Noise and effect are independent, so their squares add up.
        without_noise = math.sqrt(max(nats**2 - now.noise**2, 0))
        # If noise explains nearly all of the reading, the small remainder would allow a huge rate.
        effect = max(without_noise, LEAST_EFFECT_SHARE * nats)
        if not effect:
            return self.highest
        return min(rate * self.ceiling / effect, self.highest)

    def state(self) -> dict[str, Any]:
        return dataclasses.asdict(self.now)

    def restore(self, state: dict[str, Any]) -> None:
        self.now = dataclasses.replace(self.now, **state)
