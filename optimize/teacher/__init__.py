"""The teacher: its calls, its reflections, and the checks on what it writes."""
