mlflow:
  uri: sqlite:///artifacts/runs/mlflow.db  # the MLflow store: sqlite:///FILE, or a server's http(s) address
  experiment: visual-o1  # the MLflow experiment that the run goes into
