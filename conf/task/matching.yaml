_target_: evaluate.tasks.matching.Matching
letters: false # list the options under A and B, as the paper does
tag_file: null # a JSON file of tags to break the scores down by: {"ID": ["tag", ...]}
