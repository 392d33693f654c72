_target_: evaluate.tasks.vln.Vln
agent: landmarks # landmarks, or choice for a strong student that can compare several views and remember its path
max_steps: 10 # the most moves in an episode
connectivity: null # the folder of connectivity files; by default connectivity/, next to the data file or up to three folders above
views: null # the folder of views; by default views/, looked for in the same places
