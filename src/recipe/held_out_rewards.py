"""The reward on held-out prompts, always with the same random numbers, so that only the policy makes a difference.

The start is the model before training. The start's scores and responses are in `state`, which checkpoints keep. A role
is a network with some of its adapters active.
"""

from collections.abc import Sequence

from src.data.items import Item
from src.devices import gather, gather_shards, own_shard
from src.errors import say
from src.model.roles import Role
from src.rollout.episodes import Episode, Rollouts, known
from src.sequences import chunked, mean_of_known
from src.training.evaluation import Details, Evaluation, Gain
from src.training.run import RecipeState

HELD_OUT_STREAM = 0  # of random numbers. Training step n uses stream n


class HeldOutRewards:
    """Evaluates a policy on the held-out prompts. With a `reference`, the KL from the reference is measured too."""

    def __init__(
        self, rollouts: Rollouts, items: Sequence[Item], policy: Role, reference: Role | None, state: RecipeState
    ) -> None:
        self.rollouts = rollouts
        self.items = own_shard(items)
        self.policy = policy
        self.reference = reference
        self.state = state

    def sample(self, role: Role, when: str) -> list[Episode]:
        """Plays this process's held-out prompts. `when`, such as "now", goes into the label in the log."""
        return self.rollouts.collect(role, self.items, HELD_OUT_STREAM, label=f"held-out prompt {when}")

    def scores(self, episodes: Sequence[Episode]) -> list[float]:
        """Returns each held-out prompt's mean reward, over all processes."""
        return gather_shards(self.rollouts.by_prompt(episode.reward for episode in episodes))

    def measure_start(self, start: Role) -> list[float]:
        """Returns each held-out prompt's reward at the start. The start's responses are sampled once a run.

        On a resume, reward functions score the saved responses again, since the functions may have been edited. A run
        without reward functions keeps its saved scores. Episodes of several turns are played again, since their
        environments are gone.
        """
        state, rollouts = self.state, self.rollouts
        if rollouts.dialogues:  # episodes of several turns
            state.start_scores = self.scores(self.sample(start, "at the start"))
        elif rollouts.rewards.functions and state.start_responses is not None:  # a resume
            rollouts.seeded(HELD_OUT_STREAM)  # sets the global seeds, for a reward function that draws random numbers
            state.start_scores = gather_shards(rollouts.rescore(self.items, own_shard(state.start_responses)))
        elif rollouts.rewards.functions or state.start_scores is None:  # nothing usable was saved
            episodes = self.sample(start, "at the start")
            responses = (episode.response.ids.tolist() for episode in episodes)
            state.start_scores = self.scores(episodes)
            state.start_responses = gather_shards(list(chunked(responses, rollouts.rewards.group)))
        return state.start_scores

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Returns the episodes' metrics. With a reference, the metrics include the KL and `sampler_gap`.

        `sampler_gap` is how far the sampler's log-probabilities are from the training pass's, in nats a token.
        """
        if not self.reference:
            return self.rollouts.summarize(episodes, kl=None)
        policy_log_probs = self.rollouts.log_probs(self.policy, episodes)
        reference_log_probs = self.rollouts.log_probs(self.reference, episodes)
        kl, gaps = [], []
        for episode, of_policy, of_reference in zip(episodes, policy_log_probs, reference_log_probs, strict=True):
            kl.append(of_policy - of_reference)
            gaps.append(float((of_policy - episode.response.log_probs).abs().sum()))
        metrics = self.rollouts.summarize(episodes, kl)
        return metrics | {"sampler_gap": mean_of_known(gather(gaps)) / metrics["response_length"]}

    def details(self, episodes: Sequence[Episode], scores: list[float], start_scores: list[float]) -> list[Details]:
        """Returns each prompt's figures for evaluation.jsonl: its reward now and at the start, and its episodes.

        A reward that is NaN becomes None, for JSON.
        """
        described = map(self.rollouts.described, episodes)
        groups = gather_shards(list(chunked(described, self.rollouts.rewards.group)))
        return [
            {"reward": known(score), "reward_start": known(start), "episodes": group}
            for score, start, group in zip(scores, start_scores, groups, strict=True)
        ]

    def evaluate(self) -> Evaluation:
        self.rollouts.engine.sync(self.policy)  # vLLM's copy is stale if the policy went back to an earlier step
        episodes = self.sample(self.policy, "now")
        scores = self.scores(episodes)
        start_scores = self.state.start_scores or scores
        gain = Gain.between(start_scores, scores)
        metrics = self.summarize(episodes) | {
            "reward_start": mean_of_known(start_scores),
            "reward_gain": gain.mean,
            "reward_gain_error": gain.error,
            "count": len(scores),
        }
        kl = f"KL {metrics['kl']:.2f}, " if self.reference else ""
        say(
            f"held out: reward {metrics['reward_start']:.3f} -> {metrics['reward']:.3f} (paired standard error "
            f"{gain.error:.3f}), {kl}{metrics['cut_off']:.0%} cut off, of {len(scores)} prompts"
        )
        return Evaluation(metrics, scores, start_scores, self.details(episodes, scores, start_scores))
