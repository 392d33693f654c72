_target_: evaluate.tasks.vqa.Vqa
rubric: null # a file, for metric=judge
