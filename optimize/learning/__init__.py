"""The methods: the paper's loop, and the search."""
