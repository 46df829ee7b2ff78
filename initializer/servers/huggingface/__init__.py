"""Loaders of Hugging Face directories: transformers, vLLM, and KServe's server, which runs either."""
