"""From logits and uniform numbers to tokens."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST_BLOCK = 256  # entries of the vocabulary


def crossing(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts each row's CDF: `masses` is [rows, entries], and `target` is a share of a row's total, [rows, 1].

    Returns the first index at which the running sum reaches the target, and the share of that entry's mass it takes.
    """
    totals = masses.cumsum(1)
    target = target * totals[:, -1:]
    index = torch.searchsorted(totals, target).clamp(max=masses.shape[1] - 1)
    mass = masses.gather(1, index)
    share = 1 - (totals.gather(1, index) - target) / mass
    # The share is the next search's target. At 0, that search could stop at an entry without mass.
    return index, share.nan_to_num(1.0).clamp(torch.finfo(share.dtype).eps, 1)


def quantile_places(probs: Tensor, quantiles: Tensor) -> Tensor:
    """Returns the index at each row's quantile, [rows, 1].

    It finds the block first and then the index in it, since a running sum over a whole vocabulary is slow.
    """
    block_size = math.gcd(probs.shape[1], LONGEST_BLOCK)  # it divides the vocabulary, so no padding is needed
    blocks = probs.unflatten(1, (-1, block_size))  # [rows, blocks, block size]
    block, share = crossing(blocks.sum(2), quantiles)
    within = blocks.gather(1, block[:, :, None].expand(-1, -1, block_size))[:, 0]  # [rows, block size]
    index, _ = crossing(within, share)
    return block * block_size + index


def draw_tokens(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Samples a token for each row. Also returns its log-probability over the whole vocabulary, and the entropy.

    `uniform` has a random number in [0, 1) for each row, which decides its token.
    """
    if temperature not in (0, 1):
        logits = logits.float() / temperature
    log_probs = F.log_softmax(logits, -1, dtype=torch.float32)
    probs = log_probs.exp()
    entropy = -torch.linalg.vecdot(probs, log_probs)
    quantiles = 1 - uniform[:, None]  # above 0, so that a token without probability is never drawn
    is_greedy = temperature == 0
    if is_greedy:
        tokens = log_probs.argmax(-1, keepdim=True)
    elif top_p < 1:
        probs, order = probs.sort(-1, descending=True)
        nucleus = probs * (probs.cumsum(-1) - probs < top_p)
        tokens = order.gather(1, quantile_places(nucleus, quantiles))
    else:
        tokens = quantile_places(probs, quantiles)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0], entropy
