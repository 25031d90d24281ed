"""KV cache transfer for P/D disaggregation and KV stores, independent of vLLM.

A producer (prefill server) sends through `sender.py`, and a consumer (decode server) receives
through `receiver.py`, over one of the transports in `transport.py`. `plugin/kv_connector/` adapts
this package to vLLM's KV connector interface.
"""
