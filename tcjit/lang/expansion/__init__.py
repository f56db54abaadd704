"""From a function that calls others, or has `...`, to one that is written out. Only ranks have to be known."""
