_target_: evaluate.tasks.vqa.Vqa
rubric: null # a file, for metric=judge
unanswerable: false # allow the reply "Unanswerable", and let the search learn when to give it
