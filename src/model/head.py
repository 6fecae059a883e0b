"""From hidden states to log-probabilities, without ever holding all tokens' logits."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Logits = Callable[[Tensor], Tensor]  # from [tokens, width] to [tokens, vocabulary]
Chunkwise = Callable[..., Tensor]  # takes the hidden states first. Each input and the output have a row per token

CPU_CHUNK_LOGITS = 2**23  # few enough to stay in the processor's cache
GPU_CHUNK_LOGITS = 2**26
CHUNK_MULTIPLE = 32  # tokens, a size that suits matrix kernels
SMALLEST_CHUNK = 64


def picked_log_probs(logits_of: Logits, hidden: Tensor, targets: Tensor) -> Tensor:
    log_probs = F.log_softmax(logits_of(hidden), -1, dtype=torch.float32)
    return log_probs.gather(1, targets[:, None]).squeeze(1)


def picked_log_probs_with_gradient(logits_of: Logits, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns the targets' log-probabilities under a frozen head, and keeps no logits for the backward pass.

    The gradient with respect to the hidden states is computed now, while the logits are at hand.
    """
    detached = hidden.detach().requires_grad_()
    logits = logits_of(detached)
    all_log_probs = F.log_softmax(logits.detach(), -1, dtype=torch.float32)
    log_probs = all_log_probs.gather(1, targets[:, None])
    # The gradient of -log p with respect to the logits is the probabilities, with p - 1 at the target.
    logits_gradient = all_log_probs.exp_().scatter_(1, targets[:, None], log_probs.expm1())
    (hidden_gradient,) = torch.autograd.grad(logits, detached, logits_gradient.to(logits.dtype))

    # Subtracting zeros leaves the log-probabilities unchanged, but makes their gradient `-hidden_gradient`.
    zeros_with_gradient = hidden - hidden.detach()
    return log_probs.squeeze(1) - (zeros_with_gradient.float() * hidden_gradient).sum(-1)


def chunk_tokens(hidden: Tensor, vocabulary: int) -> int:
    """Returns the number of tokens whose logits are computed at a time."""
    tokens = (CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // vocabulary
    return max(tokens - tokens % CHUNK_MULTIPLE, SMALLEST_CHUNK)


def in_chunks(
    plain: Chunkwise, with_gradient: Chunkwise, hidden: Tensor, *others: Tensor, vocabulary: int, trains: bool
) -> Tensor:
    """Computes `plain` for a chunk of tokens at a time, and keeps no chunk's logits for the backward pass.

    If the head `trains`, the backward pass recomputes the logits. For a frozen head, `with_gradient` replaces `plain`:
    it gives the same values, and computes their gradient already in the forward pass.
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
    """Returns the targets' log-probabilities.

    `vocabulary` is the number of logits for each token. `trains` says whether the head's weights are trained.
    """
    plain = functools.partial(picked_log_probs, logits_of)
    with_gradient = functools.partial(picked_log_probs_with_gradient, logits_of)
    return in_chunks(plain, with_gradient, hidden, targets, vocabulary=vocabulary, trains=trains)


def figures_with_gradient(figures_of: Chunkwise, hidden: Tensor, *others: Tensor) -> Tensor:
    """Returns the result of `figures_of`, [tokens, figures]. Only column 0, the loss, has a gradient.

    The gradient is computed now, so that the logits need not be kept.
    """
    detached = hidden.detach().requires_grad_()
    figures = figures_of(detached, *others)
    (hidden_gradient,) = torch.autograd.grad(figures[:, 0].sum(), detached)
    zeros_with_gradient = ((hidden - hidden.detach()).float() * hidden_gradient).sum(-1, keepdim=True)
    return figures.detach() + F.pad(zeros_with_gradient, (0, figures.shape[1] - 1))


def chunked_figures(figures_of: Chunkwise, hidden: Tensor, *others: Tensor, vocabulary: int, trains: bool) -> Tensor:
    """Computes any loss over the whole vocabulary.

    `figures_of` gives several numbers for each token, [tokens, figures]. Column 0 is the loss.
    """
    with_gradient = functools.partial(figures_with_gradient, figures_of)
    return in_chunks(figures_of, with_gradient, hidden, *others, vocabulary=vocabulary, trains=trains)
