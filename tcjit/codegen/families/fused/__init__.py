"""The fused-block family: several stages in one launch."""
