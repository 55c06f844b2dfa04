"""For each family: inputs, independent references, and the bounds that its results must keep."""
