"""Lowering matrix products to `mma.sync` and `wgmma`."""
