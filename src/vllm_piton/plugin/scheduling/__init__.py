"""Parts of Piton's scheduler, and what it exchanges with the model runner."""
