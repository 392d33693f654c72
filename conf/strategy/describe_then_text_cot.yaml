_target_: optimize.strategies.describe.DescribeThen
analyse: true
image: false
