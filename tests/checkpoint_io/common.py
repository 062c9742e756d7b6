"""What the checkpoint tests share."""

from unittest import mock

from colossal_lite.quantization.formats import WeightFormat


def rounding_another_way():
    """As another device's quantizer may: a few codes are their neighbours."""
    encode = WeightFormat._encode_blocks

    def encode_otherwise(self, values):
        codes, absmax = encode(self, values)
        codes[5::997] ^= 1
        return codes, absmax

    return mock.patch.object(WeightFormat, "_encode_blocks", encode_otherwise)
