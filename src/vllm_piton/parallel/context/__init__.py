"""Context parallelism: a step's rows, and a request's cache, spread over ranks."""
