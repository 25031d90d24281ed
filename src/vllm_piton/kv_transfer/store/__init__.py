"""KV stores, which keep the KV cache of prefixes beyond an engine's own memory and lifetime.

A store *entry* is one KV head of one layer for one *segment* of a token sequence. So a server with
any parallel layout can read it, for any prompt with the same prefix.
"""
