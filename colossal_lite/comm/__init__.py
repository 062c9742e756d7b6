"""Our own collectives: FP8 ones with their codec and hooks, and rings for CPU ranks. See `quantization.fp8`."""
