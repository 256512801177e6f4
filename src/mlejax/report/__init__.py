"""The results that users hold, and how they are shown."""
