"""Hydra's configuration files. This file lets an installed package find them."""
