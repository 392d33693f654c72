defaults:
  - task: vqa # what is asked of the model
  - _self_

metric: null # the measure that drives selection; by default the task's own
seed: 0 # of the splits, the built-in set and the learning
cache_dir: artifacts/runs/cache # where replies, and images that were embedded or fetched, are kept
data:
  path: null # a file of rows, a chat log, a folder in a known layout, or mlflow:EXPERIMENT for its traces; by default the built-in set
  images: null # the folder that image paths start from; by default the file's own
  instruction: null # the request of every row that has none, such as those of a folder of classes
  limit: null # take only the first so many rows
  split: all # or train, validation, test, or a subset such as testA
  ambiguous: null # a second file, whose rows are marked or added as ambiguous
  columns: {} # your names for ours: data.columns.image=photo
  sheet: null # a workbook's sheet, by name or number; by default the first that has a header
  encoding: null # of a text file that is not UTF-8, such as gbk or cp1252
  allow_outside: false # whether a row may name a file outside the image folder
  fetch_images: false # whether an image that a row names by a web address is downloaded, once
  replies_are_answers: false # whether a chat log's replies are the references
