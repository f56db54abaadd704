"""Running the passes, and choosing among the alternatives that they leave."""
