"""The method: strategies, and how an experience is learned, selected and frozen."""
