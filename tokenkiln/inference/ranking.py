"""The k largest logits of each row, exactly, with ties going to the lower id."""

import torch
from torch import Tensor

_BLOCK = 32


def _ranked(values: Tensor, ids: Tensor, k: int) -> Tensor:
    """Columns of the k best. torch.topk breaks ties at will, so rank on one integer made of the value and the id."""
    bits = (values + 0.0).view(torch.int32)  # -0.0 becomes 0.0
    # Read as integers, positive floats keep their order and negative ones reverse it. Flipping their bits mends that.
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered.long() << 32) - ids
    if keys.device.type == "mps":  # before torch 2.13, its topk is wrong for int64
        return keys.cpu().topk(k).indices.to(keys.device)
    return keys.topk(k).indices


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Values and ids, best first. The k blocks with the largest maxima hold them all, so only those are ranked."""
    rows, width = logits.shape
    ids = torch.arange(width, device=logits.device).expand(rows, -1)
    blocks = width // _BLOCK
    if blocks > 2 * k:
        maxima = logits[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2)
        best = _ranked(maxima, ids[:, :blocks], k)
        ids = torch.cat([(best[:, :, None] * _BLOCK + ids[0, :_BLOCK]).flatten(1), ids[:, blocks * _BLOCK :]], 1)
        logits = logits.gather(1, ids)
    columns = _ranked(logits, ids, k)
    return logits.gather(1, columns), ids.gather(1, columns)
