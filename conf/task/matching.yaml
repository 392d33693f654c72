_target_: evaluate.tasks.matching.Matching
tag_file: null # JSON: {"ID": ["tag", ...]}
