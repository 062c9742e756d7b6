"""Autograd functions and kernel choices. Each names the plain version that it is tested against. None is public."""
