_target_: optimize.strategies.instantial.InstantialTurns
