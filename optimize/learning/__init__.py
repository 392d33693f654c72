"""How an experience is learned and selected."""
