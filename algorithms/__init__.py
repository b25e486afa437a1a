"""One file per algorithm. None imports another."""
