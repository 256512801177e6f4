"""From what users have (arrays, tables, formulas, streams) to the arrays a function needs."""
