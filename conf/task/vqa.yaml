_target_: evaluate.tasks.vqa.Vqa
rubric: null # a file with the judge's rubric, for metric=judge
unanswerable: false # allow the reply "Unanswerable", and let the search learn when to give it
answer_field: null # if replies are JSON, the field that holds the answer
fields: null # the fields to extract, such as [company,total]: column names, or the keys to score if the references are objects
shorthand: true # whether the built-in set uses a made-up shorthand; false gives vague wordings and follow-ups
