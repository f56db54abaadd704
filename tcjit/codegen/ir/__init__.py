"""The loop IR: expressions, stages and statements."""
