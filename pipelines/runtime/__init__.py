"""What the commands share: configuration, the cluster, tracking and the terminal."""
