_target_: optimize.strategies.direct.Direct
