"""Options: their values, their YAML files, and the winners that the tuner stores in them."""
