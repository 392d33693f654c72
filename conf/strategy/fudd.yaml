_target_: optimize.strategies.fudd.Fudd
