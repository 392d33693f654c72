_target_: optimize.strategies.reasoning.ChainOfThought
wording: Analyze the question based on the image.
