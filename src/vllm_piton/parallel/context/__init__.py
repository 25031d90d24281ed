"""Context parallelism: PCP splits a step's tokens over ranks, and DCP shards the KV cache."""
