"""The dataset or `collate_fn` uses CUDA, so each worker takes GPU memory that the model may need."""
