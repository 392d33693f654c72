mlflow:
  uri: sqlite:///artifacts/runs/mlflow.db
  experiment: visual-o1
