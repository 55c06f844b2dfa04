"""The forwards that `patch` sets. Each takes the stock route for whatever its guards do not clear."""
