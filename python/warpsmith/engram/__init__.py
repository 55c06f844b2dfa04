"""Engram, a memory of n-grams: hashing them, looking them up, and gating the result into the residual streams."""

from warpsmith.engram.gating import GateGradients, GateStatistics, gate, gate_backward, gate_forward
from warpsmith.engram.hashing import NgramRows, ngram_hash, ngram_rows, table_offsets
from warpsmith.engram.mixing import gated_conv
from warpsmith.engram.table import lookup
from warpsmith.engram.vocabulary import compress_vocabulary, hash_multipliers, prime_table_sizes
from warpsmith.engram.weights import fused_weight, grad_w_reduce

__all__ = [
    "GateGradients",
    "GateStatistics",
    "NgramRows",
    "compress_vocabulary",
    "fused_weight",
    "gate",
    "gate_backward",
    "gate_forward",
    "gated_conv",
    "grad_w_reduce",
    "hash_multipliers",
    "lookup",
    "ngram_hash",
    "ngram_rows",
    "prime_table_sizes",
    "table_offsets",
]
