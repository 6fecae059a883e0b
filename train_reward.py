"""Train a reward model on pairs of a chosen and a rejected answer. The result is one LoRA with a `score` head.

python train_reward.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data pairs.jsonl --output reward
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from common import (
    NON_NEGATIVE,
    REWARD_NOTES,
    DataKind,
    Evaluation,
    Item,
    Job,
    Lengths,
    MemoryPlan,
    Optimizer,
    Options,
    Outcome,
    Probes,
    Recipe,
    Role,
    StepLimit,
    Tally,
    UserError,
    Watch,
    evaluate_loss,
    execute,
    finish,
    flag,
    make_head,
    open_run,
    own_micro_batches,
    pair_table,
    read_supervised_job,
    token_predictions,
)


@dataclass(frozen=True)
class ScoreOptions:
    """reward model"""

    center_weight: float = flag(0.01, "weight of a loss that keeps the scores around zero", type=NON_NEGATIVE)


DEFAULTS = {
    "batch_size": 4,
    "epochs": 1.0,
    "lr_schedule": "cosine",
    "warmup": 0.05,
    "sample": Path(__file__).parent / "examples/pairs.jsonl",  # used if --data is not given
}
WITHOUT = ("full_finetune", "merge", "show_samples", "prompt", "chat")  # shared flags that this script lacks
LENGTHS = Lengths(tokens=3072, prompt_share=0.75)
RECIPE = Recipe("reward", __doc__, (ScoreOptions,), DEFAULTS, without=WITHOUT, helps=LENGTHS.helps)
# Without --lr, the rate is set so that an update moves log-probabilities by at most about `nats` / sqrt(updates). The
# move is measured every `interval` updates, after which the rate may rise by the factor `growth`.
STEP_LIMIT = StepLimit(nats=6, interval=32, growth=2)  # scores are log-odds, so their unit is the nat too


def prepare(options: Options) -> Job:
    if options.training.eval_only and not options.model.adapter:
        raise UserError("--eval-only needs a reward --adapter here, since a base has no head that scores.")
    return read_supervised_job(options, DataKind.SCORED, LENGTHS)


def load_scorer(job: Job) -> tuple[Role, Role]:
    """Loads the reward model and its reference. The reference is the model before training, without a score head.

    Each is a `Role`: a model with some of its adapters active. An --adapter keeps its head. A new head starts at zero.
    """
    head = None
    if job.start.trained:  # --adapter
        lora, head = job.start.trained.without_head()
        job = dataclasses.replace(job, start=job.start._replace(trained=lora))
    role, reference = job.load_policy()
    return role._replace(head=make_head(role.network, head, name="--adapter", train=True)), reference


def measure(
    role: Role, memory: MemoryPlan, batch: Sequence[Item], centering: float, optimizer: Optimizer | None
) -> Tally:
    """Returns this process's part of a batch's Bradley-Terry loss and metrics. With an optimizer, also runs backward.

    `memory` splits the batch into micro-batches that fit, and `centering` is --center-weight.
    """
    tally = Tally(standard_errors=optimizer is None)  # weighted sums of metrics over the micro-batches
    network = role.activate()
    for part in own_micro_batches(batch, functools.partial(memory.micro_batches, network)):
        pairs = pair_table(part, len(batch), put=lambda rows: rows.to(network.device, non_blocking=True))
        scores = role.last_numbers(part.examples)  # the head's output at each answer's end, [answers]
        chosen, rejected = scores[pairs.answer_indices].unbind(1)  # [pairs] each
        weights = pairs.weights  # each pair's share of the mean over the whole batch
        # `pairs.margins` is the data's `margin` column, or 0.
        # The centering term is from Eisenstein et al., arXiv 2312.09244.
        losses = -F.logsigmoid(chosen - rejected - pairs.margins) + centering * (chosen + rejected) ** 2
        loss = tally.add_loss(losses, weights, examples=pairs.owners)  # `owners` has the index of each pair's item
        if optimizer:
            optimizer.backward(loss)
        tally.add("accuracy", (chosen > rejected).float(), weights)
        tally.add("margin", chosen - rejected, weights)
        tally.add("chosen_reward", chosen, weights)
        tally.add("rejected_reward", rejected, weights)
        tally.add("score", (chosen + rejected) / 2, weights)
    return tally


@torch.no_grad()
def answer_scores(memory: MemoryPlan, role: Role, items: Sequence[Item]) -> list[Tensor]:
    """Returns the score of each answer of the items, in their order, as scalar tensors on the host."""
    examples = [item.example for item in items]

    def compute() -> list[Tensor]:
        by_example: dict[int, Tensor] = {}
        for group in memory.micro_batches(role.activate(), examples):
            scores = role.last_numbers([examples[index] for index in group]).cpu()
            answer_counts = [len(items[index].ranks) for index in group]
            by_example |= zip(group, scores.split(answer_counts), strict=True)
        return [score for index in range(len(items)) for score in by_example[index]]

    return memory.retrying(compute)  # again in smaller passes, if memory runs out


def scoring_notes(job: Job) -> dict[str, object]:
    """What PPO and GRPO must know to score as this run does."""
    return {
        "quantize": job.options.model.quantize,
        "raw": job.options.data.raw,
        # Pad tokens at a text's end are cut off before the text is scored.
        "skipped_token": getattr(job.start.base.config, "pad_token_id", None),
    }


def train(job: Job) -> Outcome:
    centering = job.options[ScoreOptions].center_weight
    with open_run(job) as run:
        scorer, reference = load_scorer(job)
        assert scorer.head
        memory = MemoryPlan([scorer], job.longest(scorer.network), job.options.training)
        optimizer = job.optimizer({"model": scorer.network.model, "head": scorer.head}, memory, STEP_LIMIT)
        measure_held_out = functools.partial(measure, scorer, memory, job.held_out, centering, optimizer=None)

        # The held-out items' losses at the start must be measured before `run.begin` loads a checkpoint.
        if job.start.trained and not job.options.training.eval_only:
            with torch.no_grad():
                negated_start_losses = memory.retrying(measure_held_out).scores(len(job.held_out))
        else:  # a new head gives every answer a score of 0, as does the base that --eval-only compares with
            negated_start_losses = [F.logsigmoid(torch.tensor(-item.margin)).item() for item in job.held_out]
        run.begin(optimizer, scorer, files={REWARD_NOTES: scoring_notes(job)})

        def evaluate() -> Evaluation:
            return evaluate_loss(memory, measure_held_out, negated_start_losses)

        # Probes measure on a few examples how far the model moves. The scores' move in an update sets the rate.
        of_scores = Probes(job, scorer, reference, functools.partial(answer_scores, memory))
        # The distance from the start uses the tokens' log-probabilities. Scores would not do: a model ruined by a high
        # rate gives every answer the same score, as a new model does.
        of_tokens = Probes(job, scorer, reference, functools.partial(token_predictions, memory))
        watch = Watch(
            shown=("loss", "accuracy", "margin"),
            evaluate=evaluate if job.held_out else None,
            distance=of_tokens.distance,
        )
        for batch in run.steps(job.batches(job.items), watch):
            metrics = optimizer.accumulate(functools.partial(measure, scorer, memory, batch, centering, optimizer))
            run.log(metrics | optimizer.update(metrics["loss"], of_scores.for_step(run.step)))

        return finish(job, run, roles=None)  # a reward model has no sample answers to show


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    return execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
