"""How a model is trained: the loop, the step, its state and evaluation. A `Task` says what is learnt."""
