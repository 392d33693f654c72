defaults:
  - task: vqa # what the model is asked to do
  - _self_

metric: null # the score by which candidates are selected; by default the task's usual one
seed: 0 # the random seed for the splits, the built-in set and learning
cache_dir: artifacts/runs/cache # where replies, and embedded or downloaded images, are cached
data:
  path: null # a file of rows, a chat log, a folder of classes or in another known layout, or mlflow:EXPERIMENT for traces; by default the built-in set
  images: null # the folder that image paths start from; by default the data file's folder
  instruction: null # the request for every row that has none, as in a folder of classes
  limit: null # use only the first N rows
  split: all # the rows to use: all, train, validation, test, or a subset such as testA
  ambiguous: null # a second file, whose rows mark the matching rows as vague, or are added as vague rows
  columns: {} # maps our column names to yours, as in data.columns.image=photo
  sheet: null # the Excel sheet, by name or number; by default the first visible one with a header
  encoding: null # the encoding of a text file that is not UTF-8, such as gbk or cp1252
  allow_outside: false # whether a row may name a file outside the image folder
  fetch_images: false # whether to download images that rows give as web addresses; each is downloaded once
  replies_are_answers: false # whether to use the replies in a chat log as the references
