_target_: evaluate.tasks.vqa.Vqa
rubric: null # a file, for metric=judge
unanswerable: false # allow the student to reply "Unanswerable"
