"""Tasks: how each is read, posed and scored."""
