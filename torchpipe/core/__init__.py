"""The engine: operators, their nodes, updates, and the plan that runs a batch through them."""
