"""Align a language model with DPO, on pairs of a chosen and a rejected answer. The result is one PEFT adapter.

python train_dpo.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data pairs.jsonl --output out
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import (
    NON_NEGATIVE,
    POSITIVE,
    DataKind,
    Evaluation,
    Example,
    Finding,
    Hardware,
    ItemBatch,
    Job,
    Lengths,
    Optimizer,
    Options,
    Outcome,
    PackedScorer,
    Pairs,
    Probes,
    Recipe,
    Role,
    Run,
    Scorer,
    StepLimit,
    Tally,
    UserError,
    Watch,
    answer_log_probs,
    answer_predictions,
    bounded,
    evaluate_loss,
    execute,
    finish,
    flag,
    mean_chosen_length,
    open_run,
    own_micro_batches,
    pair_table,
    read_supervised_job,
    spelled,
)

LOSSES = ["sigmoid", "ipo", "hinge", "robust", "apo_zero", "kto", "simpo", "orpo"]
WITHOUT_REFERENCE = ("simpo", "orpo")
RAISING_THE_CHOSEN = ("apo_zero", "kto")  # these losses reward the chosen answer itself, not only the margin
REFERENCE_LOOKAHEAD = 16  # steps whose reference passes run together, so that their micro-batches are full
# Without --lr, the rate is set so that an update moves log-probabilities by at most about `nats` / sqrt(updates). The
# move is measured every `interval` updates. After each measurement, the rate may rise by the factor `growth`.
# `headroom` doubles the highest rate, which would otherwise hold most runs well below that many nats.
STEP_LIMIT = StepLimit(nats=7, interval=32, growth=3, headroom=2)
# A base that gets its template from this run has yet to learn to answer. With the usual hold, it learns stock phrases.
UNTAUGHT_HOLD_WEIGHT = 2.0
FREE_FALL = 2  # nats that a chosen answer may lose before its fall is penalized
HOLDING_SFT_WEIGHT = 0.2  # as in Llama 3 (arXiv 2407.21783). At 1, the preferences are learned much more slowly
DAMAGING_FALL = 10  # nats that the held-out chosen answers may lose before the fall is reported
DAMAGING_SHARE = 0.25  # or this share of their log-probability, if larger, since long answers drift further
ALMOST_CERTAIN = -1e-6  # a log-probability whose odds are still finite


@dataclass(frozen=True)
class DpoOptions:
    """DPO"""

    loss: str = flag("sigmoid", "the preference loss", choices=LOSSES)
    beta: float = flag(None, "how closely the policy is held to the reference: 0.1, or 2 for simpo", type=POSITIVE)
    label_smoothing: float = flag(0.0, "for robust: the share of wrong labels", type=bounded(float, 0, 0.5, ends="[)"))
    sft_weight: float = flag(None, "of an added loss on the chosen tokens: 0, or 1 for orpo", type=NON_NEGATIVE)
    hold_weight: float = flag(
        None,
        "of a loss that holds up the chosen answers: 1, or 2 on a base that gets a template. 0 gives plain DPO",
        type=NON_NEGATIVE,
        neutral=0.0,  # for resuming a run from before this flag
    )
    simpo_margin: float = flag(0.5, "for simpo: the margin that it aims at", type=NON_NEGATIVE)
    bad_weight: float = flag(1.0, "for kto: the weight of a bad answer, against 1 for a good one", type=POSITIVE)


DEFAULTS = {
    "lora_r": 32,
    "lora_alpha": 64,
    "rslora": True,
    "batch_size": 4,
    "epochs": 1.0,
    "lr_schedule": "cosine",
    "warmup": 0.05,
    "sample": Path(__file__).parent / "examples/pairs.jsonl",  # used if --data is not given
}
LENGTHS = Lengths(tokens=3072, prompt_share=0.75)
RECIPE = Recipe("dpo", __doc__, (DpoOptions,), DEFAULTS, helps=LENGTHS.helps)


def has_lone_answers(job: Job) -> bool:
    """Whether a held-out answer is only labelled good or bad, as KTO allows, and has no other to be compared with."""
    return bool((job.held_out.fact("answers") == 1).any())


def prepare(options: Options, hardware: Hardware | None = None, lengths: Lengths = LENGTHS) -> Job:
    """Reads the data and settles the options, before any weights are loaded. `fill` sets the flags that are None."""
    dpo = options[DpoOptions]
    for name, loss in (("label_smoothing", "robust"), ("simpo_margin", "simpo"), ("bad_weight", "kto")):
        if getattr(dpo, name) != getattr(DpoOptions, name) and dpo.loss != loss:
            raise UserError(f"{spelled(name)} has no effect on --loss {dpo.loss}. Use --loss {loss}.")
    if dpo.hold_weight and dpo.loss in WITHOUT_REFERENCE:
        raise UserError(f"--hold-weight needs a reference, which --loss {dpo.loss} lacks. Use --sft-weight.")
    data_kind = DataKind.LABELLED if dpo.loss == "kto" else DataKind.PAIRS  # KTO also takes lone answers
    job = read_supervised_job(options, data_kind, lengths, hardware)
    if job.is_alone and has_lone_answers(job):
        raise UserError("lone good and bad answers are scored against a reference. Pass --adapter, or data of pairs.")
    hold_weight = UNTAUGHT_HOLD_WEIGHT if job.options.data.adds_template else 1.0
    return job.fill(
        beta=2.0 if dpo.loss == "simpo" else 0.1,
        sft_weight=1.0 if dpo.loss == "orpo" else 0.0,
        hold_weight=0.0 if dpo.loss in WITHOUT_REFERENCE else hold_weight,
    )


# In the losses below, `log_probs` has the policy's summed log-probability of each answer, [pairs, 2]: chosen, then
# rejected. `pairs.reference` has the reference's, and `pairs.lengths` the answers' tokens, in the same shape.
# `pairs.present` is 1, or 0 for the side that a lone good or bad answer lacks.


def rewards_of(log_probs: Tensor, pairs: Pairs, dpo: DpoOptions) -> Tensor:
    """Returns the implicit rewards, [pairs, 2]: chosen, then rejected. The side that a KTO item lacks gets 0."""
    if dpo.loss in WITHOUT_REFERENCE:
        return dpo.beta * log_probs / pairs.lengths * pairs.present
    return dpo.beta * (log_probs - pairs.reference) * pairs.present


def preference_loss(log_probs: Tensor, pairs: Pairs, kl: Tensor | float, dpo: DpoOptions) -> Tensor:
    """Returns a loss for each pair. `kl` is KTO's reference point."""
    rewards = rewards_of(log_probs, pairs, dpo)
    chosen, rejected = rewards.unbind(1)
    margin = chosen - rejected
    if dpo.loss == "ipo":  # Azar et al., arXiv 2310.12036, eq. 17, per token as in TRL
        per_token = rewards / dpo.beta / pairs.lengths
        return (per_token[:, 0] - per_token[:, 1] - 1 / (2 * dpo.beta)) ** 2
    if dpo.loss == "hinge":  # Zhao et al., arXiv 2305.10425
        return F.relu(1 - margin)
    if dpo.loss == "robust":  # Chowdhury et al., arXiv 2403.00409
        wrong = dpo.label_smoothing
        return (wrong * F.logsigmoid(-margin) - (1 - wrong) * F.logsigmoid(margin)) / (1 - 2 * wrong)
    if dpo.loss == "apo_zero":  # D'Oosterlinck et al., arXiv 2408.06266
        return torch.sigmoid(-chosen) + torch.sigmoid(rejected)
    if dpo.loss == "kto":  # Ethayarajh et al., arXiv 2402.01306
        of_good = torch.sigmoid(dpo.beta * kl - chosen)
        of_bad = dpo.bad_weight * torch.sigmoid(rejected - dpo.beta * kl)
        sides = torch.stack([of_good, of_bad], 1)
        return (sides * pairs.present).sum(1) / pairs.present.sum(1).clamp(min=1)
    if dpo.loss == "simpo":  # Meng et al., arXiv 2405.14734
        return -F.logsigmoid(margin - dpo.simpo_margin)
    if dpo.loss == "orpo":  # Hong et al., arXiv 2403.07691
        means = (log_probs / pairs.lengths).clamp(max=ALMOST_CERTAIN)
        log_odds = means - (-means.expm1()).log()
        return -dpo.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
    return -F.logsigmoid(margin)  # Rafailov et al., arXiv 2305.18290, eq. 7


def sft_loss(log_probs: Tensor, pairs: Pairs) -> Tensor:
    """The chosen answer's negative log-probability, scaled so that a batch's mean is a mean over tokens."""
    # `token_weight` is one over the mean length of the batch's chosen answers.
    return -log_probs[:, 0] * pairs.present[:, 0] * pairs.constants["token_weight"]


def hold_loss(log_probs: Tensor, pairs: Pairs, dpo: DpoOptions) -> Tensor:
    """Keeps the chosen answer likely. DPO sees only the margin, which can grow while both answers become less likely.

    A penalty applies once the chosen answer is FREE_FALL nats below the reference (arXiv 2402.13228). The probability
    that leaves the rejected answer could go to any text, so a small SFT loss draws it to the chosen answer (arXiv
    2404.19733).
    """
    fall = (pairs.reference - log_probs)[:, 0] * pairs.present[:, 0]
    penalty = dpo.beta * F.relu(fall - FREE_FALL)
    if dpo.sft_weight or dpo.loss in RAISING_THE_CHOSEN:  # the main loss already raises the chosen answer
        return penalty
    return penalty + HOLDING_SFT_WEIGHT * sft_loss(log_probs, pairs)


class Preferences:
    """The loss over a job's items. A batch is a list of indices into `items`: training items, then held-out items.

    An item is a tokenized prompt with its answers. A `Role` is a model with some of its adapters active, and the
    `scorer` runs a role on micro-batches.
    """

    def __init__(self, job: Job, policy: Role, reference: Role, scorer: Scorer, run: Run) -> None:
        self.policy = policy
        self.reference = reference
        self.scorer = scorer
        self.run = run
        self.dpo = job.options[DpoOptions]
        self.is_its_own_reference = job.is_alone  # --eval-only without an --adapter
        self.max_length = job.options.data.max_length
        self.items = job.items + job.held_out
        self.held_out = list(range(len(job.items), len(self.items)))
        self.has_lone_answers = has_lone_answers(job)
        width = max(2, int(self.items.fact("answers").max()))  # the most answers that an item has
        run.state.reference_log_probs = torch.full((len(self.items), width), torch.nan)

    @property
    def reference_log_probs(self) -> Tensor:
        """[items, answers], NaN until known. A resume replaces the table."""
        assert self.run.state.reference_log_probs is not None
        return self.run.state.reference_log_probs

    def ensure_reference(self, needed: list[int], upcoming: Iterable[list[int]] = ()) -> None:
        """Fills in the reference's log-probabilities of the `needed` items.

        If a needed item is missing, the same passes also cover the items of the `upcoming` batches.
        """
        known = self.reference_log_probs
        if known[needed, 0].isnan().any():
            missing = [index for index in dict.fromkeys(itertools.chain(needed, *upcoming)) if known[index, 0].isnan()]
            results = answer_log_probs(self.scorer, self.reference, [self.items[index].example for index in missing])
            for index, values in zip(missing, results, strict=True):
                known[index, : len(values)] = torch.tensor(values)

    def mismatched_kl(self, batch: list[int]) -> float:
        """KTO's reference point: the mean log-ratio of policy to reference, on mismatched prompts and answers."""
        if self.dpo.loss != "kto" or len(batch) < 2:
            return 0.0
        examples = [self.items[index].example for index in batch]
        neighbours = examples[-1:] + examples[:-1]  # each prompt gets the previous example's answers
        mixed = []
        for own, other in zip(examples, neighbours, strict=True):
            room = self.max_length - len(own.prompt)
            mixed.append(Example(own.prompt, tuple(answer[:room] for answer in other.answers)))
        policy = np.concatenate(answer_log_probs(self.scorer, self.policy, mixed))
        reference = np.concatenate(answer_log_probs(self.scorer, self.reference, mixed))
        return max(float((policy - reference).mean()), 0.0)

    def losses(self, log_probs: Tensor, pairs: Pairs) -> Tensor:
        preference = preference_loss(log_probs, pairs, pairs.constants["kl"], self.dpo)
        return preference + self.dpo.sft_weight * sft_loss(log_probs, pairs)

    def token_weight(self, batch: list[int]) -> float:
        """One over the mean length of the batch's chosen answers, which makes the SFT loss a mean over tokens."""
        return len(batch) / max(sum(mean_chosen_length(self.items[index]) for index in batch), 1)

    def measure(self, batch: list[int], kl: float, optimizer: Optimizer | None) -> Tally:
        """Returns this process's part of a batch's metrics. With an optimizer, also accumulates the gradients.

        `kl` is KTO's reference point. A `Tally` keeps weighted sums. Its `add` and `add_loss` return the weighted sum
        of the values passed in, with its gradient. `pairs.weights` is each pair's share of the batch's mean, and
        `pairs.owners` has the place in the batch of each pair's item.
        """
        tally = Tally(standard_errors=optimizer is None)
        token_weight = self.token_weight(batch)
        items = [self.items[index] for index in batch]
        for part in own_micro_batches(items, functools.partial(self.scorer.micro_batches, self.policy)):
            reference = self.reference_log_probs[[batch[place] for place in part.indices]]
            to_device = self.scorer.put
            pairs = pair_table(part, len(batch), to_device, reference, token_weight=token_weight, kl=kl)

            of_answers = self.scorer.log_probs(self.policy, part.examples)
            log_probs = of_answers[pairs.answer_indices]  # [pairs, 2]
            loss = tally.add_loss(self.losses(log_probs, pairs), pairs.weights, examples=pairs.owners)
            if optimizer:
                if self.dpo.hold_weight:
                    hold = tally.add("hold_loss", hold_loss(log_probs, pairs, self.dpo), pairs.weights)
                    loss = loss + self.dpo.hold_weight * hold
                optimizer.backward(loss)
            elif not self.has_lone_answers:
                of_chosen, of_rejected = (log_probs / pairs.lengths).unbind(1)  # a figure that needs no reference
                tally.add("likelihood_accuracy", (of_chosen > of_rejected).float(), pairs.weights)
            if not self.is_its_own_reference:
                self.add_metrics(tally, log_probs.detach(), pairs, is_held_out=optimizer is None)
        return tally

    def add_metrics(self, tally: Tally, log_probs: Tensor, pairs: Pairs, *, is_held_out: bool) -> None:
        """Tallies the implicit rewards and, for `drift_damage`, how far the held-out chosen answers have moved."""
        chosen, rejected = rewards_of(log_probs, pairs, self.dpo).unbind(1)
        tally.add("accuracy", (chosen > rejected).float(), pairs.weights)
        tally.add("margin", chosen - rejected, pairs.weights)
        tally.add("chosen_reward", chosen, pairs.weights)
        tally.add("rejected_reward", rejected, pairs.weights)
        if is_held_out:
            tally.add("drift", (log_probs - pairs.reference)[:, 0] * pairs.present[:, 0], pairs.weights)
            tally.add("chosen_start", pairs.reference[:, 0] * pairs.present[:, 0], pairs.weights)

    def start_scores(self) -> list[float]:
        """Each held-out item's loss under the reference, negated: the baseline of evaluations. No model is run."""
        scores = []
        token_weight = self.token_weight(self.held_out)
        for index in self.held_out:
            pairs = pair_table(
                ItemBatch(indices=[0], items=[self.items[index]]),
                batch_size=1,
                put=Tensor.cpu,
                reference=self.reference_log_probs[[index]],
                token_weight=token_weight,
                kl=0.0,
            )
            scores.append(-float(self.losses(pairs.reference, pairs) @ pairs.weights))
        return scores

    def evaluate(self) -> Evaluation:
        self.ensure_reference(self.held_out)
        measure = functools.partial(self.measure, self.held_out, self.mismatched_kl(self.held_out), optimizer=None)
        return evaluate_loss(self.scorer.memory, measure, self.start_scores())


def drift_damage(history: list[dict[str, float]]) -> list[Finding]:
    """Reports a fault if the held-out chosen answers have become far less likely. `history` has each step's metrics."""
    # `eval_drift` is the change in the answers' mean log-probability, and `eval_chosen_start` is the reference's mean.
    latest = history[-1] if history else {}
    fall = -latest.get("eval_drift", 0.0)
    start_nats = -latest.get("eval_chosen_start", 0.0)
    if fall <= max(DAMAGING_FALL, DAMAGING_SHARE * start_nats):
        return []
    return [Finding(f"the chosen answers became {fall:.0f} nats less likely")]


def train(job: Job, make_scorer: Callable[[Job, Role, Role], Scorer] = PackedScorer) -> Outcome:
    uses_reference = job.options[DpoOptions].loss not in WITHOUT_REFERENCE
    with open_run(job) as run:
        policy, reference = job.load_policy()
        scorer = make_scorer(job, policy, reference)
        optimizer = job.optimizer({"model": policy.network.model}, scorer.memory, STEP_LIMIT)
        preferences = Preferences(job, policy, reference, scorer, run)
        batches = list(job.batches(range(len(job.items))))
        run.begin(optimizer, policy)  # resumes from a checkpoint, if there is one

        # Probes are a few examples for measuring an update's size, and the policy's distance from the reference.
        probes = Probes(job, policy, reference, functools.partial(answer_predictions, scorer))
        evaluate = preferences.evaluate if job.held_out else None
        watch = Watch(shown=("loss", "accuracy", "margin"), evaluate=evaluate, distance=probes.distance)
        for batch in run.steps(batches, watch):
            if uses_reference:
                # Rounding depends on the micro-batch. Step 0 has no lookahead, so that the reference gets the policy's
                # micro-batches, and the first margins are exactly 0.
                upcoming = batches[run.step + 1 : run.step + REFERENCE_LOOKAHEAD] if run.step else []
                preferences.ensure_reference(batch, upcoming)
            kl = preferences.mismatched_kl(batch)
            metrics = optimizer.accumulate(functools.partial(preferences.measure, batch, kl, optimizer))
            metrics |= optimizer.update(metrics["loss"], probes.for_step(run.step))
            run.log(metrics | scorer.device_metrics())

        return finish(job, run, roles=(policy, reference), damage=drift_damage(run.until_result()))


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    return execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
