"""From a traced program to compiled derivatives."""
