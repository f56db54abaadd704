"""The tiled family, which lowers any stage."""
