_target_: optimize.strategies.describe.DescribeThen
analyse: false
image: true
