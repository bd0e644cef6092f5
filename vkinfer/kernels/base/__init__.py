"""What all kernels share: tasks, storage and views, the encoding of launches, and the cost model."""
