_target_: counting.Counting
