"""The TC language: parsing, checking, range inference and the reference evaluator."""
