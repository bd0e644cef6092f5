"""What stays on the device between calls: arrays, weights and KV caches."""
