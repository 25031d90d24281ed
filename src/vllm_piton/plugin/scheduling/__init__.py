"""Parts of Piton's scheduler, and the messages that it exchanges with the model runner."""
