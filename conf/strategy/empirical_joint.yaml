_target_: optimize.strategies.empirical.Joint
