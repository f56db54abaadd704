"""The tiled family: any one stage, with every axis split into blocks, threads and registers."""
