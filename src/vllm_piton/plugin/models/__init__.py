"""Models that Piton defines itself: DeepSeek V4, and the wrapper around a MindSpore Cell."""
