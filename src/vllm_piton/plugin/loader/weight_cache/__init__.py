"""The packed-weight cache, from which a second start maps its weights instead of packing them."""
