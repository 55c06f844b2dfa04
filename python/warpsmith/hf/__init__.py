"""`patch` for Hugging Face models. Nothing here imports transformers before a model of its own arrives."""
