"""Which episodes a decoder works on next: they wait for room, run, and pause while an environment answers.

An episode is known by its index in `rollouts`. Its draws are uniform random numbers, one to sample each token. A
rollout's `reply` is the environment's pending answer, and `take_reply` moves the finished answer's tokens to `given`.
"""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from src.rollout.decoders import Decoder, Episodes
from src.rollout.trajectories import Response, Rollout, wait_for_replies

DRAWN_FIELDS = 4  # a token's id, log-probability, entropy and value
REPLY_INTERVAL = 8  # steps. Replies that have come meanwhile share one pass


class Scheduler:
    """Runs one round: decodes each rollout until it is over or has used its `draws`.

    The sampler continues an unfinished rollout in the next round, with the rollout's tokens so far as the prompt.
    """

    def __init__(
        self, decoder: Decoder, rollouts: Sequence[Rollout], draws: list[Tensor], stop_ids: Collection[int]
    ) -> None:
        self.decoder = decoder
        self.rollouts = rollouts
        self.stop_ids = list(stop_ids)
        self.uniform = nn.utils.rnn.pad_sequence(draws, batch_first=True).numpy()  # [episodes, tokens]
        self.limits = np.array([len(own) for own in draws])
        self.drawn = np.zeros((*self.uniform.shape, DRAWN_FIELDS), np.float32)  # [episodes, tokens, fields]
        self.lengths = np.zeros(len(draws), np.int64)  # with the environment's tokens
        self.turn_starts = np.zeros(len(draws), np.int64)
        self.waiting: Episodes = np.arange(len(draws))
        self.running: Episodes = self.waiting[:0]
        self.paused: list[int] = []

    def run(self) -> None:
        for step in itertools.count():
            if len(self.waiting):
                self.start()
            if self.paused and not len(self.running):
                wait_for_replies(self.rollouts[episode] for episode in self.paused)
                self.resume()
            elif self.paused and step % REPLY_INTERVAL == 0:
                self.resume()
            if len(self.running):
                self.step()
            elif not len(self.waiting) and not self.paused:
                return

    def start(self) -> None:
        """Starts as many waiting episodes as the decoder has room for, and records their first tokens."""
        first_rows = self.decoder.start(self.waiting, self.uniform[self.waiting, 0])
        started, self.waiting = np.split(self.waiting, [len(first_rows)])
        if len(started):
            self.running = np.concatenate([self.running, self.record(started, first_rows)])

    def step(self) -> None:
        running = self.running
        lengths = self.lengths[running]
        last_tokens = self.drawn[running, lengths - 1, 0].astype(np.int64)
        rows = self.decoder.step(running, lengths, last_tokens, self.uniform[running, lengths])
        self.running = self.record(running, rows)

    def record(self, episodes: Episodes, rows: np.ndarray) -> Episodes:
        """Stores each episode's new token, a row of DRAWN_FIELDS. Returns the episodes whose turn goes on."""
        self.drawn[episodes, self.lengths[episodes]] = rows
        self.lengths[episodes] += 1
        has_stopped = np.isin(rows[:, 0], self.stop_ids) | (self.lengths[episodes] == self.limits[episodes])
        leaving = []
        for episode in episodes[has_stopped]:
            rollout = self.rollouts[episode]
            rollout.add(self.turn_of(episode), self.stop_ids)
            if rollout.reply and self.decoder.can_extend:  # the episode keeps its cache, for the reply to extend
                self.paused.append(episode)
            else:
                leaving.append(episode)
        if leaving:
            self.decoder.release(np.array(leaving))
        return episodes[~has_stopped]

    def turn_of(self, episode: int) -> Response:
        """Returns the tokens that an episode has drawn in its current turn of this round."""
        rows = self.drawn[episode, self.turn_starts[episode] : self.lengths[episode]]
        ids, log_probs, entropy, values = torch.from_numpy(rows.T.copy())
        return Response(ids.int().numpy(), log_probs, entropy, values)

    def resume(self) -> None:
        """Resumes each paused episode whose reply has come, in the cache that the episode has kept.

        If the reply leaves no room for a further token in this round, the episode is released until the next round.
        """
        unanswered, resuming, leaving = [], [], []
        for episode in sorted(self.paused):
            rollout = self.rollouts[episode]
            rollout.take_reply()  # this doesn't wait, so `reply` stays set if the environment is still busy
            if rollout.reply:
                unanswered.append(episode)
            elif rollout.is_over or self.lengths[episode] + len(rollout.given) >= self.limits[episode]:
                leaving.append(episode)
            else:
                resuming.append(episode)
        self.paused = unanswered
        if leaving:
            self.decoder.release(np.array(leaving))
        if resuming:
            self.append_replies(np.array(resuming))
            self.running = np.union1d(self.running, resuming)

    def append_replies(self, episodes: Episodes) -> None:
        """Appends the environment's tokens to each episode, and extends the cache by as many tokens.

        The cache always lacks an episode's latest token, which the next step feeds in. So the cache gets the token
        before the reply, and then all but the last of the reply's tokens.
        """
        lengths_before = self.lengths[episodes]
        uncached = []
        for episode, start in zip(episodes, lengths_before, strict=True):
            given = self.rollouts[episode].given
            end = start + len(given)
            self.drawn[episode, start:end, 0] = given
            self.lengths[episode] = self.turn_starts[episode] = end
            uncached.append(self.drawn[episode, start - 1 : end - 1, 0].astype(np.int32))
        self.decoder.extend(episodes, lengths_before, uncached)
