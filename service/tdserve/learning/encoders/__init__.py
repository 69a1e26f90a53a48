"""Turn raw observations into features. Stored sessions are replayed through this code, so its output is a format."""

from tdserve.learning.encoders.blocks import BLOCKS, Block
from tdserve.learning.encoders.encoder import Encoder

__all__ = ["BLOCKS", "Block", "Encoder"]
