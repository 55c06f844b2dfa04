"""`warpsmith selftest`, and the inputs, oracles and comparisons that it shares with the test suite."""
