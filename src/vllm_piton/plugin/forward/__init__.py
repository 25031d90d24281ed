"""One rank's forward pass: the request table, the model call, `lm_head` and pooling."""
