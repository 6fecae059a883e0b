"""Teach a language model from demonstrations: conversations, prompts with completions, or plain text.

python train_sft.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data conversations.jsonl --output out
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from common import (
    DataKind,
    Evaluation,
    Item,
    Job,
    MemoryPlan,
    Optimizer,
    Options,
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
    open_run,
    own_shard,
    pick_hardware,
    plan_batches,
    read_job,
    say,
    step_probe,
    to_device,
    token_predictions,
    with_lengths,
)

DEFAULTS: dict[str, object] = {
    "batch_size": 8,
    "epochs": 1.0,
    "lr_schedule": "cosine",
    "warmup": 0.05,
    "lora_targets": None,
}
DEFAULTS |= {"sample": Path(__file__).parent / "examples/pairs.jsonl"}
RECIPE = Recipe("sft", __doc__, (), DEFAULTS, without=("all_pairs",))
STEP_LIMIT = StepLimit(nats=24, interval=32, growth=2)  # an answer's tokens are meant to move far


def prepare(options: Options) -> Job:
    start = Start.read(options.model)
    options = with_lengths(options, context_length(start.base.config), 4096, 0.5)
    job = read_job(options, start, DataKind.DEMONSTRATIONS, pick_hardware())
    # A base may never have seen a new end of turn. Only the head can then tell it from other untrained tokens.
    has_new_ending = options.data.chat_template or not job.chat.ending_ids <= set(start.base.stop_ids())
    return job.fill(lora_targets="all-linear,lm_head" if has_new_ending else "all-linear")


def measure(role: Role, memory: MemoryPlan, batch: Sequence[Item], optimizer: Optimizer | None = None) -> Tally:
    """This process's part of the mean loss over a batch's taught tokens and, with an optimizer, of its gradients."""
    tally, network, own = Tally(errors=not optimizer), role.activate(), own_shard(range(len(batch)))
    tokens = sum(int(item.loss_mask.sum()) for item in batch)
    for group in memory.micro_batches(network, [batch[place].example for place in own]):
        places = [own[index] for index in group]
        items = [batch[place] for place in places]
        loss_mask, counts = (
            np.concatenate([item.loss_mask for item in items]),
            [int(item.loss_mask.sum()) for item in items],
        )
        log_probs = network.score([item.example for item in items], picked=loss_mask).log_probs
        losses = torch.stack([-part.mean() for part in log_probs.split(counts)])
        loss = tally.add_loss(losses, to_device([np.array(counts)], network.device) / tokens, places)
        if optimizer:
            optimizer.backward(loss)
    return tally


def train(job: Job) -> None:
    training = job.options.training
    if job.options.data.chat_template and (own := job.start.trained) and "lm_head" not in str(own.weights.keys()):
        say("--adapter doesn't cover lm_head, so it may not learn a new end of turn. As --sft-adapter, it would.")
    with open_run(job) as run:
        policy, reference = job.load_policy()
        memory = MemoryPlan([policy], job.longest(policy.network), training)
        optimizer = job.optimizer({"model": policy.network.model}, memory, STEP_LIMIT)
        run.begin(optimizer, exporter(job, policy))
        predict = functools.partial(token_predictions, memory)
        count = len(job.held_out)

        def held_out(role: Role) -> Tally:
            return memory.retrying(lambda: measure(role, memory, job.held_out))

        def evaluate() -> Evaluation:
            if run.state.start_scores is None:
                run.state.start_scores = held_out(reference).scores(count)
            evaluation = held_out(policy).evaluation(run.state.start_scores)
            metrics = evaluation.metrics
            say(f"held out: loss {metrics['loss_start']:.4f} -> {figure(metrics, 'loss', 4)}, of {count} examples")
            return evaluation

        distance = functools.partial(distance_between, job, policy, reference, predict)
        watch = Watch(("loss",), evaluate if job.held_out else None, distance)
        for batch in run.steps(plan_batches(job.items, job.steps, training), watch):
            metrics = optimizer.accumulate(functools.partial(measure, policy, memory, batch, optimizer))
            run.log(metrics | optimizer.update(metrics["loss"], step_probe(job, run.step, policy, predict)))

        finish(job, run, (policy, reference))


def main(argv: Sequence[str] | None = None) -> None:
    execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
