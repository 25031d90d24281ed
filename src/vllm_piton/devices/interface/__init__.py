"""The interface between Piton and the hardware: `Device`, and one protocol for each concern."""
