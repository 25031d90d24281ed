"""`piton proxy`: the HTTP router for P/D disaggregation, in front of prefill and decode servers."""
