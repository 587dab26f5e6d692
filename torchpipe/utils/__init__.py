"""General helpers that do not depend on operators or chains."""
