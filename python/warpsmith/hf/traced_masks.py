"""Attention under torch.compile, where no plan can read the batch and transformers always makes a dense mask.

Each key's interval of queries is found on the device. The compiler fuses that with the making of the mask, which is
then never stored.
"""

from typing import Any

import torch
from torch import Tensor

from warpsmith.hf import parts, plan_guards
from warpsmith.hf.sites import Site, site_of
from warpsmith.ops.attention import MAX_HEAD_SIZE, attention, is_tuned

#: The keyword by which a backbone tells its layers that their masks are transformers' own, and so intervals.
KEYWORD = "warpsmith_mask_has_intervals"


def keywords(backbone: Any, site: Site, mask: Any) -> dict[str, bool]:
    """For a backbone's call that continues no cache."""
    is_made = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)
    is_sdpa = backbone.config._attn_implementation == "sdpa" and "kwargs" in site.parameters
    if not (is_made and is_sdpa) or plan_guards.plan_obstacle(backbone, site):
        return {}
    attentions = plan_guards.attentions(list(backbone.layers))
    return {KEYWORD: True} if any(type(site_of(each).kind) is parts.Attention for each in attentions) else {}


def _is_tuned(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    return width <= MAX_HEAD_SIZE and (device.type == "cpu" or is_tuned(device, dtype, width, width))


_is_tuned._dynamo_marked_constant = True  # type: ignore[attr-defined]


def takes(module: Any, q: Tensor, mask: Any) -> bool:
    is_dense = isinstance(mask, Tensor) and mask.dtype == torch.bool
    return is_dense and _is_tuned(q.device, q.dtype, module.head_dim)


def attend(_module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> tuple[Tensor, None]:
    seen, count = mask[:, 0].expand(len(q), -1, -1), q.shape[2]
    queries = torch.arange(count, dtype=torch.int32, device=q.device)[:, None]
    ends = torch.where(seen, queries + 1, 0).amax(1)
    bounds = torch.stack([torch.where(seen, queries, count).amin(1).minimum(ends), ends], -1)
    extras = {"scale": options["scaling"], "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    return attention(q, k, v, bounds=bounds, **extras).transpose(1, 2), None
