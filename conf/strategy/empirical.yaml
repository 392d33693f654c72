_target_: optimize.strategies.empirical.Empirical
