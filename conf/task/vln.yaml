_target_: evaluate.tasks.vln.Vln
agent: landmarks # or choice, for a student that can weigh several views and its own history
max_steps: 10
connectivity: null # connectivity/, beside the episodes or up to three folders above
views: null # views/, likewise
