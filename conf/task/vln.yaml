_target_: evaluate.tasks.vln.Vln
agent: landmarks # or choice, for a student that can weigh several views and its own history
max_steps: 10 # the most moves in an episode
connectivity: null # connectivity/, beside the episodes or up to three folders above
views: null # views/, likewise
