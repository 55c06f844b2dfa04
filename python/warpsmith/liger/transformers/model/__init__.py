"""The loss of a causal language model."""
