"""Model loading: reads a checkpoint into a model, and packs its weights. See `load_model.py`."""
