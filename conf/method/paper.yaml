_target_: optimize.learning.paper.Paper
