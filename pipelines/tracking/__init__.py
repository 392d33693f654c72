"""What a run leaves behind: its folder, its MLflow run, and the prompt registry."""
