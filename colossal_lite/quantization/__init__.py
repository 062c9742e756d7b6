"""Quantized weights and FP8 communication."""
