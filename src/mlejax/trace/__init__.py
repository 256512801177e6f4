"""Reading the user's function: its program, its faults and what it proves about the rows."""
