"""Distributed execution: TP, PP, DP, EP, SP, context parallelism (PCP and DCP) and EPLB."""
