"""Complex numbers as pairs of real ones, so that nothing after the checker has to know them."""
