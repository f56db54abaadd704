"""The tensor-core families: contractions of 16-bit operands, and chains of them."""
