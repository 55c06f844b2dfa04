"""`warpsmith train`."""
