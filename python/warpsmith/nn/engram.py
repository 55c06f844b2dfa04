"""A whole Engram layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpsmith import engram
from warpsmith._core.checks import require_at_least, require_shape
from warpsmith._core.limits import MAX_TAPS, require_within
from warpsmith._core.tensors import is_autocasting

_TABLE_STD = 0.02
_MAX_ROWS = torch.iinfo(torch.int32).max
_FP32_EPS = torch.finfo(torch.float32).eps


class EngramState(NamedTuple):
    """The last few tokens of each sequence: all that later ones depend on."""

    hidden: Tensor
    input_ids: Tensor
    position_ids: Tensor


def _token_classes(vocab_size: int, tokenizer: Any) -> Sequence[int]:
    if tokenizer is None:
        return range(vocab_size)
    if len(tokenizer) > vocab_size:
        raise ValueError(
            f"Engram: tokenizer has {len(tokenizer)} tokens, expected at most vocab_size, {vocab_size}"
        )
    classes = engram.compress_vocabulary(tokenizer)
    count = max(classes) + 1
    return [*classes, *range(count, count + vocab_size - len(classes))]


def _table_sizes(
    table_size: int | Sequence[int], max_ngram: int, tables: int, layer_id: int, layer_ids: Sequence[int]
) -> list[list[int]]:
    bases = [table_size] * (max_ngram - 1) if isinstance(table_size, int) else list(table_size)
    if len(bases) != max_ngram - 1 or not all(1 <= base <= _MAX_ROWS for base in bases):
        raise ValueError(f"Engram: table_size is {table_size}, expected 1 to {_MAX_ROWS}, or {max_ngram - 1} such")
    if layer_id not in layer_ids:
        raise ValueError(f"Engram: layer_id is {layer_id}, expected one of layer_ids, {list(layer_ids)}")
    sizes = engram.prime_table_sizes(bases, tables, layer_ids.index(layer_id) + 1)[-1]
    if (rows := sum(map(sum, sizes))) > _MAX_ROWS:
        raise ValueError(f"Engram: table_size gives {rows} rows in all, expected at most {_MAX_ROWS}")
    return sizes


class Engram(nn.Module):
    """Looks up each token's n-grams in hashed tables, and adds what it finds to the residual streams.

    Each length from 2 to `max_ngram` has `tables` tables, of a prime number of rows from `table_size` on and
    `table_width` columns. `layer_ids` lists all of a model's Engram layers, so that no two share a prime. With a
    `tokenizer`, tokens that differ only in case, accents or spacing count as one. The table's gradient is dense
    unless `sparse` is set or `table.main_grad` exists: see `warpsmith.engram.lookup`.
    """

    classes: Tensor
    multipliers: Tensor
    table_sizes: Tensor

    def __init__(
        self,
        hidden_size: int,
        streams: int,
        vocab_size: int,
        *,
        layer_id: int = 0,
        layer_ids: Sequence[int] | None = None,
        tokenizer: Any = None,
        pad_id: int = 0,
        max_ngram: int = 3,
        tables: int = 8,
        table_size: int | Sequence[int] = 646_400,
        table_width: int = 64,
        conv_taps: int = 4,
        seed: int = 0,
        sparse: bool = False,
        eps: float = _FP32_EPS,
        clamp: float = 1e-6,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        counts = {"hidden_size": hidden_size, "streams": streams, "vocab_size": vocab_size, "tables": tables}
        for name, value in (counts | {"table_width": table_width}).items():
            require_at_least("Engram", name, value, 1)
        for name, value, lowest in (("max_ngram", max_ngram, 2), ("layer_id", layer_id, 0), ("seed", seed, 0)):
            require_at_least("Engram", name, value, lowest)
        require_within("Engram", "conv_taps", conv_taps, MAX_TAPS, 1)
        if pad_id >= vocab_size:
            raise ValueError(f"Engram: pad_id is {pad_id}, expected less than vocab_size, {vocab_size}")
        self.layer_id, self.pad_id, self.max_ngram, self.sparse = layer_id, pad_id, max_ngram, sparse
        self.eps, self.clamp, self.norm_eps = eps, clamp, norm_eps

        classes = _token_classes(vocab_size, tokenizer)
        sizes = _table_sizes(table_size, max_ngram, tables, layer_id, layer_ids or [layer_id])
        multipliers = engram.hash_multipliers(max(classes) + 1, max_ngram, layer_id=layer_id, seed=seed)
        # Kept on the host too, for a module that is made on the meta device.
        self._constants = {
            "classes": torch.tensor(classes, dtype=torch.int32, device="cpu"),
            "multipliers": torch.tensor(multipliers, dtype=torch.int64, device="cpu"),
            "table_sizes": torch.tensor(sizes, dtype=torch.int32, device="cpu"),
        }
        for name, constant in self._constants.items():
            self.register_buffer(name, torch.empty(constant.shape, dtype=constant.dtype, device=device))

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.table = parameter(sum(map(sum, sizes)), table_width)
        features = (max_ngram - 1) * tables * table_width
        self.projection = nn.Linear(features, (streams + 1) * hidden_size, device=device, dtype=dtype)
        self.hidden_norm_weight = parameter(streams, hidden_size)
        self.key_norm_weight = parameter(streams, hidden_size)
        self.conv_norm_weight = parameter(streams, hidden_size)
        self.conv_weight = parameter(streams, hidden_size, conv_taps)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Fills the buffers. A small table and a filter of zeros start the layer near the identity."""
        nn.init.normal_(self.table, std=_TABLE_STD)
        for weight in (self.hidden_norm_weight, self.key_norm_weight, self.conv_norm_weight):
            nn.init.ones_(weight)
        nn.init.zeros_(self.conv_weight)
        for name, constant in self._constants.items():
            self.get_buffer(name).copy_(constant)

    def forward(self, hidden: Tensor, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """`hidden` `[B, T, M, H]` plus the layer's output. A position id of 0 starts a packed document."""
        streams, width = self.hidden_norm_weight.shape
        hashed = engram.ngram_rows(
            input_ids,
            self.classes,
            self.multipliers,
            self.table_sizes,
            pad_id=self.pad_id,
            position_ids=position_ids,
        )
        require_shape("Engram", "hidden", hidden.shape, (*input_ids.shape, streams, width))
        dtype = torch.get_autocast_dtype(hidden.device.type) if is_autocasting(hidden) else self.conv_weight.dtype
        found = engram.lookup(self.table, hashed.rows, sparse=self.sparse, dtype=dtype)
        return engram.gated_conv(
            hidden,
            self.projection(found.flatten(-2)).unflatten(-1, (streams + 1, width)),
            engram.fused_weight(self.hidden_norm_weight, self.key_norm_weight),
            self.conv_norm_weight,
            self.conv_weight,
            hashed.depth,
            dilation=self.max_ngram,
            eps=self.eps,
            clamp=self.clamp,
            norm_eps=self.norm_eps,
        )

    def step(
        self,
        hidden: Tensor,
        input_ids: Tensor,
        state: EngramState | None = None,
        position_ids: Tensor | None = None,
    ) -> tuple[Tensor, EngramState]:
        """Carries sequences on by any number of tokens. Returns their outputs, and the state for the next step."""
        positions = torch.ones_like(input_ids) if position_ids is None else position_ids.expand_as(input_ids)
        tokens, known = EngramState(hidden, input_ids, positions), 0
        if state is not None:
            tokens = EngramState(*(torch.cat(pair, 1) for pair in zip(state, tokens, strict=True)))
            known = state.input_ids.shape[1]
        reach = self.conv_weight.shape[-1] * self.max_ngram - 1  # To the first token of the earliest tap's n-gram.
        return self(*tokens)[:, known:], EngramState(*(tensor[:, -reach:].clone() for tensor in tokens))

    def extra_repr(self) -> str:
        (streams, width), (rows, columns) = self.hidden_norm_weight.shape, self.table.shape
        return (
            f"hidden_size={width}, streams={streams}, vocab_size={len(self.classes)}, layer_id={self.layer_id},"
            f" max_ngram={self.max_ngram}, table={rows}x{columns}, sparse={self.sparse}"
        )
