"""Tools that know nothing of chains."""
