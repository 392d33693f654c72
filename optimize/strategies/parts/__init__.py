"""The parts that an experience is made of. A module in this folder is found by being here."""
