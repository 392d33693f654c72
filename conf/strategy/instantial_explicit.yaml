_target_: optimize.strategies.instantial.Instantial
explicit: true
