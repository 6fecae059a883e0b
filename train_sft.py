"""Teach a language model from demonstrations: conversations, prompts with completions, or plain text.

python train_sft.py --base HuggingFaceTB/SmolLM2-360M-Instruct --data conversations.jsonl --output out
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common import (
    SHARE,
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
    Watch,
    evaluate_loss,
    execute,
    finish,
    flag,
    open_run,
    own_micro_batches,
    read_supervised_job,
    say,
    token_predictions,
)


@dataclass(frozen=True)
class SftOptions:
    """SFT"""

    lora_dropout: float = flag(
        0.0,
        "share of the LoRA's inputs dropped in training",
        type=SHARE,
        unless="full_finetune",
    )


DEFAULTS = {
    "batch_size": 8,
    "epochs": 1.0,
    "lr_schedule": "cosine",
    "warmup": 0.05,
    "lora_targets": None,
    "sample": Path(__file__).parent / "examples/pairs.jsonl",  # used if --data is not given
}
LENGTHS = Lengths(tokens=4096, prompt_share=0.5)
HELPS = LENGTHS.helps | {
    "lora_targets": "layer names, as q_proj,v_proj; by default all-linear, and lm_head for a new end of turn"
}
RECIPE = Recipe("sft", __doc__, (SftOptions,), DEFAULTS, without=("all_pairs",), helps=HELPS)
# Without --lr, the rate is set so that an update moves log-probabilities by at most about `nats` / sqrt(updates). The
# move is measured every `interval` updates, after which the rate may rise by the factor `growth`.
# An answer's tokens are meant to move far, so the highest rate often decides. Above `headroom`, small models overshoot.
STEP_LIMIT = StepLimit(nats=24, interval=32, growth=2, headroom=0.6)


def prepare(options: Options) -> Job:
    """Reads the data and settles the options, before any weights are loaded."""
    job = read_supervised_job(options, DataKind.DEMONSTRATIONS, LENGTHS)
    # The template may end a turn with a token that the base was never trained on. Such tokens have near-identical
    # rows in lm_head, so only a LoRA on lm_head itself can make one of them likelier than the others.
    has_new_ending = options.data.chat_template or not job.chat.ending_ids <= set(job.start.base.stop_ids())
    return job.fill(lora_targets="all-linear,lm_head" if has_new_ending else "all-linear")


def measure(role: Role, memory: MemoryPlan, batch: Sequence[Item], optimizer: Optimizer | None = None) -> Tally:
    """Returns this process's part of the mean loss over a batch's trained tokens.

    `role` is a model with some of its adapters active, and `memory` splits the batch into micro-batches that fit.
    With an `optimizer`, the gradients are accumulated too. Without an optimizer, this is an evaluation.
    """
    tally = Tally(standard_errors=optimizer is None)  # weighted sums of metrics over the micro-batches
    network = role.activate()
    tokens = sum(int(item.loss_mask.sum()) for item in batch)
    for micro_batch in own_micro_batches(batch, functools.partial(memory.micro_batches, network)):
        counts = [int(item.loss_mask.sum()) for item in micro_batch.items]
        loss_mask = np.concatenate([item.loss_mask for item in micro_batch.items])
        log_probs = network.score(micro_batch.examples, picked=loss_mask).log_probs
        losses = torch.stack([-item_log_probs.mean() for item_log_probs in log_probs.split(counts)])
        weights = (torch.tensor(counts) / tokens).to(network.device, non_blocking=True)
        loss = tally.add_loss(losses, weights, micro_batch.indices)
        if optimizer:
            optimizer.backward(loss)
    return tally


def train(job: Job) -> Outcome:
    adapter = job.start.trained  # --adapter, if given
    if job.options.data.chat_template and adapter and not any("lm_head" in key for key in adapter.weights):
        say("--adapter doesn't cover lm_head, so it may not learn a new end of turn. As --sft-adapter, it would.")
    with open_run(job) as run:
        policy, reference = job.load_policy()
        reference.make_way_for(policy)  # moves the reference off the device, unless it shares the policy's network
        memory = MemoryPlan([policy], job.longest(policy.network), job.options.training)
        optimizer = job.optimizer({"model": policy.network.model}, memory, STEP_LIMIT)
        run.begin(optimizer, policy)  # resumes from a checkpoint, if there is one

        def evaluate() -> Evaluation:
            if run.state.start_scores is None:  # each held-out example's loss under the reference, negated
                start = memory.retrying(lambda: measure(reference, memory, job.held_out))
                run.state.start_scores = start.scores(len(job.held_out))
                reference.make_way_for(policy)
            return evaluate_loss(memory, lambda: measure(policy, memory, job.held_out), run.state.start_scores)

        # On a few examples, probes measure how far an update moves the model, and its distance from the start.
        probes = Probes(job, policy, reference, functools.partial(token_predictions, memory))
        watch = Watch(shown=("loss",), evaluate=evaluate if job.held_out else None, distance=probes.distance)
        for batch in run.steps(job.batches(job.items), watch):
            torch.manual_seed(job.options.training.seed + run.step)  # so that a resumed run has the same dropout
            metrics = optimizer.accumulate(functools.partial(measure, policy, memory, batch, optimizer))
            run.log(metrics | optimizer.update(metrics["loss"], probes.for_step(run.step)))

        return finish(job, run, roles=(policy, reference))


def main(argv: Sequence[str] | None = None) -> Outcome | None:
    return execute(RECIPE, argv, prepare, train)


if __name__ == "__main__":
    main()
