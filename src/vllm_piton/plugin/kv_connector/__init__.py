"""Piton's KV connector for P/D disaggregation: vLLM's connector interface, on `kv_transfer/`.

`connector.py` is the entry. The KV data itself is sent by `kv_transfer/sender.py`, and received by
`kv_transfer/receiver.py`.
"""
