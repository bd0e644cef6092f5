"""Attention for any front end: scaled dot-product and linear attention, masks, rotary embeddings and KV caches."""
