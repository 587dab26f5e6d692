"""The built-in operators, other than those of an update."""
