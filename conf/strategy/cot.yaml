_target_: optimize.strategies.reasoning.ChainOfThought
wording: Think it step by step.
