"""What a person reads: the plan, the progress, the terminal's tables, and report.html."""
