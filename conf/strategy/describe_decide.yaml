_target_: optimize.strategies.describe.DescribeDecide
