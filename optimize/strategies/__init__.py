"""Ways from an instruction to an answer."""
