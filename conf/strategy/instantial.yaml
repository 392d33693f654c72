_target_: optimize.strategies.instantial.Instantial
