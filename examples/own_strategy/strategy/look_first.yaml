_target_: own_strategy.LookFirst
