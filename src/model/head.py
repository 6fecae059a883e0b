"""From hidden states to log-probabilities, without ever holding all tokens' logits."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Logits = Callable[[Tensor], Tensor]  # from [tokens, width] to [tokens, vocabulary]
Chunkwise = Callable[..., Tensor]  # its inputs, the hidden states first, and its output have a row for each token

CPU_CHUNK_LOGITS = 2**23  # which stay in the processor's cache
GPU_CHUNK_LOGITS = 2**26
CHUNK_MULTIPLE = 32  # tokens, as matrix kernels like them
SMALLEST_CHUNK = 64


def picked_log_probs(logits_of: Logits, hidden: Tensor, targets: Tensor) -> Tensor:
    log_probs = F.log_softmax(logits_of(hidden), -1, dtype=torch.float32)
    return log_probs.gather(1, targets[:, None]).squeeze(1)


def picked_log_probs_with_gradient(logits_of: Logits, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns the targets' log-probabilities under a frozen head, and keeps no logits for the backward pass.

    Each token's gradient with respect to its hidden state is computed now, while its logits are at hand.
    """
    detached = hidden.detach().requires_grad_()
    logits = logits_of(detached)
    all_log_probs = F.log_softmax(logits.detach(), -1, dtype=torch.float32)
    log_probs = all_log_probs.gather(1, targets[:, None])
    # The gradient of -log p with respect to the logits is the probabilities, with p - 1 at the target.
    errors = all_log_probs.exp_().scatter_(1, targets[:, None], log_probs.expm1())
    (slope,) = torch.autograd.grad(logits, detached, errors.to(logits.dtype))

    # Subtracting these zeros leaves the values as they are, and gives them the gradient `-slope`.
    zeros_with_gradient = hidden - hidden.detach()
    return log_probs.squeeze(1) - (zeros_with_gradient.float() * slope).sum(-1)


def chunk_tokens(hidden: Tensor, vocabulary: int) -> int:
    """Returns for how many tokens at a time the logits are computed."""
    tokens = (CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // vocabulary
    return max(tokens - tokens % CHUNK_MULTIPLE, SMALLEST_CHUNK)


def in_chunks(
    plain: Chunkwise, with_gradient: Chunkwise, hidden: Tensor, *others: Tensor, vocabulary: int, trains: bool
) -> Tensor:
    """Computes `plain` for a chunk of tokens at a time, and keeps no chunk's logits for the backward pass.

    If the head `trains`, they are recomputed. If it is frozen, `with_gradient` takes the gradient at once.
    """
    compute = plain
    if trains and torch.is_grad_enabled():
        compute = functools.partial(checkpoint, plain, use_reentrant=False)
    elif hidden.requires_grad:
        compute = with_gradient

    size = chunk_tokens(hidden, vocabulary)
    chunks = zip(*(part.split(size) for part in (hidden, *others)), strict=True)
    return torch.cat([compute(*chunk) for chunk in chunks])


def chunked_log_probs(logits_of: Logits, hidden: Tensor, targets: Tensor, vocabulary: int, *, trains: bool) -> Tensor:
    """Returns the targets' log-probabilities. `vocabulary` is its size, and `trains` says whether the head does."""
    plain = functools.partial(picked_log_probs, logits_of)
    with_gradient = functools.partial(picked_log_probs_with_gradient, logits_of)
    return in_chunks(plain, with_gradient, hidden, targets, vocabulary=vocabulary, trains=trains)


def figures_with_gradient(figures_of: Chunkwise, hidden: Tensor, *others: Tensor) -> Tensor:
    """Returns `figures_of`'s numbers, [tokens, figures], of which only the first, the loss, has a gradient.

    That gradient is taken now, so that the logits need not be kept.
    """
    detached = hidden.detach().requires_grad_()
    figures = figures_of(detached, *others)
    (slope,) = torch.autograd.grad(figures[:, 0].sum(), detached)
    zeros_with_gradient = ((hidden - hidden.detach()).float() * slope).sum(-1, keepdim=True)
    return figures.detach() + F.pad(zeros_with_gradient, (0, figures.shape[1] - 1))


def chunked_figures(figures_of: Chunkwise, hidden: Tensor, *others: Tensor, vocabulary: int, trains: bool) -> Tensor:
    """Computes any loss over the whole vocabulary.

    `figures_of` gives several numbers for each token, [tokens, figures], of which the first is the loss.
    """
    with_gradient = functools.partial(figures_with_gradient, figures_of)
    return in_chunks(figures_of, with_gradient, hidden, *others, vocabulary=vocabulary, trains=trains)
