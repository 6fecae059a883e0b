"""From logits and uniform numbers to tokens."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST_BLOCK = 256  # entries of the vocabulary


def crossing(masses: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts each row's CDF. `masses` is [rows, entries] and need not sum to 1, and `quantiles` is [rows, 1].

    Returns the index of the entry in which each quantile falls, and how far into that entry it falls, from 0 to 1.
    """
    running_sums = masses.cumsum(1)
    target = quantiles * running_sums[:, -1:]
    index = torch.searchsorted(running_sums, target).clamp(max=masses.shape[1] - 1)
    overshoot = running_sums.gather(1, index) - target
    share = 1 - overshoot / masses.gather(1, index)
    # The share is the next search's quantile. At 0, that search could stop at an entry without mass.
    return index, share.nan_to_num(1.0).clamp(torch.finfo(share.dtype).eps, 1)


def quantile_places(probs: Tensor, quantiles: Tensor) -> Tensor:
    """Returns the index at each row's quantile, [rows, 1].

    A running sum over a whole vocabulary is slow. So one search finds a block of entries, and a second searches inside.
    """
    block_size = math.gcd(probs.shape[1], LONGEST_BLOCK)  # a divisor of the vocabulary's size needs no padding
    blocks = probs.unflatten(1, (-1, block_size))  # [rows, blocks, block size]
    block, share = crossing(blocks.sum(2), quantiles)
    within = blocks.gather(1, block[:, :, None].expand(-1, -1, block_size))[:, 0]  # [rows, block size]
    index, _ = crossing(within, share)
    return block * block_size + index


def draw_tokens(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Samples a token for each row. Also returns its log-probability over the whole vocabulary, and the entropy.

    `uniform` has a random number in [0, 1) for each row. That number decides the row's token.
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
