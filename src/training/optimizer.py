"""From losses to updated weights: summing over processes, clipping and the learning rate.

A step is one batch, and may take several updates. Without --lr, `StepSize` sets the rate by trials: a trial
measures how far an update moves the predictions on a few examples. A `Probe` computes those predictions.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from src.devices import Hardware, gather, is_sharded, local_part, process_count
from src.model.adapter_files import class_neutral
from src.model.memory import MemoryPlan
from src.options import TrainingOptions
from src.sequences import chunked
from src.training.evaluation import Weights
from src.training.step_size import Probe, StepSize, Trial, nats_between
from src.training.tally import Tally

FIRST_LOSS_SCALE = 2.0**10  # in fp16
MOST_COPIED_WEIGHTS = 2**28
BUCKET_TENSORS = 64  # how many gradients one all-reduce sums
FIRST_WARMUP_STEP = 0.5  # what step 0 counts as


def rate_factor(step: int, steps: int, options: TrainingOptions) -> float:
    """Returns the schedule's factor for `step`, counted from 0. The factor is never 0, so that every step trains."""
    warmup = min(math.ceil(options.warmup * steps), steps - 1)
    if step < warmup:
        return max(step, FIRST_WARMUP_STEP) / warmup
    done = (step - warmup) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[options.lr_schedule]


class Optimizer:
    """AdamW over the modules' trainable weights.

    With several processes, each process works on a share of the batch. The gradients are summed once, after an
    update's last pass, so that uneven packing can neither hang the run nor change the loss.
    """

    def __init__(
        self,
        trained: Mapping[str, nn.Module],
        options: TrainingOptions,
        hardware: Hardware,
        memory: MemoryPlan,
        step_size: StepSize,
    ) -> None:
        """`trained` maps a prefix to each module. In a checkpoint, a weight's name starts with its module's prefix."""
        self.step_size = step_size
        self.options = options
        self.end_graph = hardware.end_graph  # on a TPU, runs the operations traced so far; else None
        self.memory = memory
        weights: dict[str, Tensor] = {}
        for owner, module in trained.items():
            weights |= {f"{owner}.{name}": weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.size = sum(weight.numel() for weight in weights.values())
        # The optimizer and the checkpoints see only this process's part of a sharded weight.
        self.parameters = {name: local_part(weight) for name, weight in weights.items()}
        self.sharded = {name: weight for name, weight in weights.items() if is_sharded(weight)}
        is_cpu_or_cuda = hardware.device.type in ("cpu", "cuda")
        betas = (options.adam_beta1, options.adam_beta2)
        self.adam = torch.optim.AdamW(self.parameters.values(), betas=betas, weight_decay=0.0, fused=is_cpu_or_cuda)
        scaled = memory.first.dtype == torch.float16 and is_cpu_or_cuda  # `memory.first` is the policy's network
        scaler_device = hardware.device if scaled else torch.device("cpu")
        self.scaler = torch.amp.GradScaler(scaler_device.type, FIRST_LOSS_SCALE, enabled=scaled)
        # GradScaler refuses to unscale or step before its first `scale`, and a process with an empty share has no loss.
        self.scaler.scale(torch.zeros((), device=scaler_device))
        self.rate_factor = 1.0  # of the step under way, from its schedule
        self.updates = 0  # in the step under way
        self.before: dict[str, Any] | None = None  # the state before that step's first update, for `rewind`

    @property
    def rate(self) -> float:
        """The learning rate of the step under way."""
        return self.step_size.now.peak * self.rate_factor

    def begin_step(self, rate_factor: float) -> None:
        self.rate_factor = rate_factor
        self.updates = 0
        self.before = None

    def end_step(self) -> None:
        """Frees the gradients, so that evaluations and sampling can use the memory."""
        self.begin_step(self.rate_factor)  # so that `rewind` can't undo the finished step
        self.adam.zero_grad()

    def allow_rewind(self) -> None:
        """Copies the state before a step of several updates, for `rewind`. Only a LoRA is small enough to copy."""
        if self.size < MOST_COPIED_WEIGHTS and not self.sharded:
            self.before = copy.deepcopy(self.state())

    def rewind(self) -> bool:
        """Goes back to the start of the current step. Returns False if the state from then was not copied."""
        if not self.updates:
            return True
        if self.before is None:
            return False
        self.restore(self.before)
        return True

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def accumulate(self, passes: Callable[[], Tally]) -> dict[str, float]:
        """Runs an update's forward and backward `passes`, again if memory runs out, and returns their metrics.

        Gradients and metrics are summed over the processes.
        """

        def attempt() -> Tally:
            self.adam.zero_grad()
            if self.end_graph:
                # Setting a gradient that is None and adding to a gradient are two graphs for a TPU to compile.
                # Starting from zeros, every micro-batch adds, so one graph is enough.
                for parameter in self.parameters.values():
                    parameter.grad = torch.zeros_like(parameter)
                self.end_graph()
            return passes()

        metrics = self.memory.retrying(attempt).totals()
        if process_count() > 1:
            self.sum_gradients()
        return metrics

    def sum_gradients(self) -> None:
        """Replaces each gradient with its sum over the processes. A missing gradient counts as zeros."""
        for name, weight in self.sharded.items():  # FSDP has averaged the sharded weights' gradients
            mean = torch.zeros_like(weight) if weight.grad is None else weight.grad
            self.parameters[name].grad = local_part(mean) * process_count()
            weight.grad = None
        whole = [parameter for name, parameter in self.parameters.items() if name not in self.sharded]
        for bucket in chunked(whole, BUCKET_TENSORS):
            parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in bucket]
            flat = torch.cat([part.flatten() for part in parts])
            dist.all_reduce(flat)
            for weight, part in zip(bucket, flat.split([weight.numel() for weight in bucket]), strict=True):
                weight.grad = part.view_as(weight)

    def gradient_norm(self) -> float:
        """Returns the norm over all processes, without fp16's loss scale."""
        gradients = {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}
        whole = [gradient for name, gradient in gradients.items() if name not in self.sharded]
        norms = [nn.utils.get_total_norm(whole).item()]
        if self.sharded:
            norms += gather([nn.utils.get_total_norm([gradients[name] for name in self.sharded]).item()])
        return math.hypot(*norms) / self.scaler.get_scale()

    def update(self, loss: float, probe: Probe, signal: float | None = None) -> dict[str, float]:
        """Clips and applies the gradients. Nothing that isn't finite reaches the weights.

        Without --lr, the rate is measured on the `probe`. `signal` says how much there was to learn from, such as the
        rewards' spread, and is by default the clipped gradient's norm. A weak signal keeps the rate from rising.
        """
        norm = self.gradient_norm()
        self.scaler.unscale_(self.adam)
        total = torch.tensor(norm).to(self.memory.first.device, non_blocking=True)
        nn.utils.clip_grads_with_norm_(self.parameters.values(), self.options.max_grad_norm, total)
        # In fp16, the loss scale may overflow the gradients. The scaler then skips the update and lowers the scale.
        # A scale of 1, as in every other dtype, cannot be the cause.
        may_be_overflow = self.scaler.get_scale() > 1
        has_bad_gradients = not math.isfinite(norm) and not may_be_overflow
        if not math.isfinite(loss) or has_bad_gradients:
            raise SystemExit(
                f"error: an update has a loss of {loss} and a gradient norm of {norm}. The checkpoints are sound. "
                "Try a lower --lr or a wider --dtype, with a new --output."
            )
        self.adam.param_groups[0]["lr"] = self.rate
        self.updates += 1
        if self.options.weight_decay and math.isfinite(norm):
            self.decay_weights()
        self.scaler.step(self.adam)
        self.scaler.update()
        if self.end_graph:
            self.end_graph()
        if not math.isfinite(norm):
            return {"grad_norm": 0.0}
        if signal is None:
            signal = min(norm, self.options.max_grad_norm)
        self.limit_update(probe, signal)
        return {"grad_norm": norm}

    @torch.no_grad()
    def decay_weights(self) -> None:
        """Applies AdamW's weight decay. As in TRL, norms and biases don't decay.

        The decay is applied apart from Adam's update, since `redo_update` rescales Adam's update.
        """
        matrices = [weight for weight in self.parameters.values() if weight.ndim > 1 and weight.grad is not None]
        torch._foreach_mul_(matrices, 1 - self.rate * self.options.weight_decay)

    def limit_update(self, probe: Probe, signal: float) -> None:
        """Lets `step_size` adjust the rate if a trial is due, and then redoes the latest update at the new rate."""

        def start_trials() -> Trial:
            """Probes the weights from before the update. Returns a function from a rate to how far the probe moves."""
            self.redo_update(0.0)
            old_predictions = probe()

            def trial(rate: float) -> float:
                self.redo_update(rate)
                return nats_between(old_predictions, probe())

            return trial

        try:
            self.step_size.after_update(signal, start_trials)
        finally:
            self.redo_update(self.rate)

    @torch.no_grad()
    def redo_update(self, rate: float) -> None:
        """Changes the weights as if the latest update had been made at `rate`. A rate of 0 undoes the update.

        Adam's moments give the update's direction, so no copy of the weights is needed.
        """
        (group,) = self.adam.param_groups
        change = group["lr"] - rate
        if not change:
            return
        beta1, beta2 = group["betas"]
        for parameter in self.parameters.values():
            if parameter.grad is None:
                continue
            moments = self.adam.state[parameter]
            deviation = (moments["exp_avg_sq"] / (1 - beta2 ** moments["step"])).sqrt_().add_(group["eps"])
            mean = moments["exp_avg"] * (change / (1 - beta1 ** moments["step"]))
            parameter.add_(mean.div_(deviation))
        group["lr"] = rate
        if self.end_graph:
            self.end_graph()

    def copy_weights(self) -> Weights:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def set_weights(self, weights: Weights) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def state(self) -> dict[str, Any]:
        return {
            "parameters": {name: parameter.detach() for name, parameter in self.parameters.items()},
            "optimizer": self.adam.state_dict(),
            "scaler": self.scaler.state_dict(),
            "step_size": self.step_size.state(),
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        """Restores the weights and the optimizer's state.

        Weights are matched by name, without levels such as "language_model.", since the run may have begun on another
        class of a multimodal model. Saved weights without a match, such as a vision tower's unused LoRA, are skipped.
        """
        saved_indices = {class_neutral(name): saved_index for saved_index, name in enumerate(state["parameters"])}
        weights = list(state["parameters"].values())
        saved = state["optimizer"]
        moments = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            saved_index = saved_indices[class_neutral(name)]
            parameter.copy_(weights[saved_index])
            if saved_index in saved["state"]:
                moments[index] = saved["state"][saved_index]
        groups = [saved["param_groups"][0] | {"params": list(range(len(self.parameters)))}]
        self.adam.load_state_dict({"state": moments, "param_groups": groups})
        self.scaler.load_state_dict(state["scaler"])
        self.step_size.restore(state["step_size"])
