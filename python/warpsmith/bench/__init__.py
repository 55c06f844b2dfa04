"""`warpsmith bench`."""
