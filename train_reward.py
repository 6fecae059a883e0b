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
    MemoryPlan,
    Optimizer,
    Options,
    Predictions,
    Recipe,
    Role,
    Start,
    StepLimit,
    Tally,
    Watch,
    context_length,
    distance_between,
    execute,
    exporter,
    figure,
    finish,
    flag,
    make_head,
    open_run,
    own_shard,
    pair_owners,
    pair_table,
    pick_hardware,
    plan_batches,
    read_job,
    say,
    step_probe,
    token_predictions,
    with_lengths,
)


@dataclass(frozen=True)
class ScoreOptions:
    """reward model"""

    center_weight: float = flag(0.01, "weight of a loss that keeps the scores around zero", type=NON_NEGATIVE)


DEFAULTS: dict[str, object] = {"batch_size": 4, "epochs": 1.0, "lr_schedule": "cosine", "warmup": 0.05}
DEFAULTS |= {"sample": Path(__file__).parent / "examples/pairs.jsonl"}
RECIPE = Recipe(
    "reward", __doc__, (ScoreOptions,), DEFAULTS, without=("full_finetune", "merge", "show_samples", "prompt")
)
STEP_LIMIT = StepLimit(nats=6, interval=32, growth=2)  # scores are log-odds, so their unit is the nat too


def prepare(options: Options) -> Job:
    start = Start.read(options.model)
    options = with_lengths(options, context_length(start.base.config), 3072, 0.75)
    return read_job(options, start, DataKind.SCORED, pick_hardware())


def load_scorer(job: Job) -> tuple[Role, Role]:
    """With the reference. An --adapter keeps its head. A new head starts at zero."""
    lora, head = job.start.trained.without_head() if job.start.trained else (None, None)
    role, reference = dataclasses.replace(job, start=job.start._replace(trained=lora)).load_policy()
    return role._replace(head=make_head(role.network, head, "--adapter", train=True)), reference


def measure(
    role: Role, memory: MemoryPlan, batch: Sequence[Item], centering: float, optimizer: Optimizer | None
) -> Tally:
    """This process's part of a batch's Bradley-Terry loss and metrics and, with an optimizer, of its gradients."""
    tally, network, own = Tally(errors=not optimizer), role.activate(), own_shard(range(len(batch)))
    for group in memory.micro_batches(network, [batch[place].example for place in own]):
        places = [own[index] for index in group]
        items = [batch[place] for place in places]
        pairs = pair_table(items, len(batch), lambda rows: rows.to(network.device, non_blocking=True))
        chosen, rejected = role.last_numbers([item.example for item in items])[pairs.places].unbind(1)
        weights = pairs.weights
        # The second term is from Eisenstein et al., arXiv 2312.09244.
        losses = -F.logsigmoid(chosen - rejected - pairs.margins) + centering * (chosen + rejected) ** 2
        loss = tally.add_loss(losses, weights, pair_owners(items, places))
        if optimizer:
            optimizer.backward(loss)
        tally.add("accuracy", (chosen > rejected).float(), weights)
        tally.add("margin", chosen - rejected, weights)
        tally.add("score", (chosen + rejected) / 2, weights)
    return tally


@torch.no_grad()
def answer_scores(memory: MemoryPlan, role: Role, items: Sequence[Item]) -> Predictions:
    examples = [item.example for item in items]

    def compute() -> Predictions:
        by_example: dict[int, Tensor] = {}
        for group in memory.micro_batches(role.activate(), examples):
            scores = role.last_numbers([examples[index] for index in group]).cpu()
            by_example |= zip(group, scores.split([len(items[index].ranks) for index in group]), strict=True)
        return [score for index in range(len(items)) for score in by_example[index]]

    return memory.retrying(compute)


def train(job: Job) -> None:
    training, centering = job.options.training, job.options[ScoreOptions].center_weight
    with open_run(job) as run:
        scorer, reference = load_scorer(job)
        memory = MemoryPlan([scorer], job.longest(scorer.network), training)
        optimizer = job.optimizer({"model": scorer.network.model, "head": scorer.head}, memory, STEP_LIMIT)
        notes = {"quantize": job.options.model.quantize, "raw": job.options.data.raw}
        notes["skipped_token"] = getattr(job.start.base.config, "pad_token_id", None)

        predict = functools.partial(answer_scores, memory)
        count = len(job.held_out)

        @torch.no_grad()
        def held_out() -> Tally:
            return memory.retrying(lambda: measure(scorer, memory, job.held_out, centering, None))

        # Before a checkpoint replaces the weights. A new head, and the base that --eval-only compares with, score 0.
        if job.start.trained and not training.eval_only:
            start_scores = held_out().scores(count)
        else:
            start_scores = [F.logsigmoid(torch.tensor(-item.margin)).item() for item in job.held_out]
        run.begin(optimizer, exporter(job, scorer, {REWARD_NOTES: notes}))

        def evaluate() -> Evaluation:
            evaluation = held_out().evaluation(start_scores)
            metrics = evaluation.metrics
            say(
                f"held out: loss {figure(metrics, 'loss', 4)}, accuracy {figure(metrics, 'accuracy')} (chance is 0.5), "
                f"of {count} examples"
            )
            return evaluation

        def distance() -> float:
            """Of the language model underneath: one that a high rate has ruined scores all alike, as a new one does."""
            return distance_between(job, scorer, reference, functools.partial(token_predictions, memory))

        watch = Watch(("loss", "accuracy", "margin"), evaluate if job.held_out else None, distance)
        for batch in run.steps(plan_batches(job.items, job.steps, training), watch):
            metrics = optimizer.accumulate(functools.partial(measure, scorer, memory, batch, centering, optimizer))
            run.log(metrics | optimizer.update(metrics["loss"], step_probe(job, run.step, scorer, predict)))

        finish(job, run, None)


def main(argv: Sequence[str] | None = None) -> None:
    execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
