_target_: evaluate.tasks.vqa.Vqa
rubric: null # a file, for metric=judge
unanswerable: false # allow the reply "Unanswerable", and let the search learn when to give it
answer_field: null # where replies are JSON, the field that is the answer
fields: null # the columns that hold the fields to extract, such as [company,total]; of objects, the keys that count
shorthand: true # whether the built-in set is in a made-up shorthand
