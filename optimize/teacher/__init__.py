"""The teacher: reflection, its guided form, and the checks on what it writes."""
