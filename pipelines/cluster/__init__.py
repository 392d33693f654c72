"""Starting Ray, placing the models on it, and the gateway that every call passes."""
