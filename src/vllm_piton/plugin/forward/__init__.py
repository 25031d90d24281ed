"""The forward pass of one rank: the model call, `lm_head` and pooling."""
