"""Code that depends on the vLLM release, or that works around vLLM's behaviour.

docs/internals/vllm-internals.md says which upstream change would end each workaround.
"""
