"""The released names of `optimize.learning.protocol`."""

from optimize.learning.protocol import Ablation, Findings, Method, Needs, SearchLimits, Teaching, until_capped
from optimize.learning.protocol import Hyperparameters as Recipe
from optimize.learning.protocol import Problem as Study

__all__ = ["Ablation", "Findings", "Method", "Needs", "Recipe", "SearchLimits", "Study", "Teaching", "until_capped"]
