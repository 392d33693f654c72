"""report.html: one page that a person can judge a run by."""
