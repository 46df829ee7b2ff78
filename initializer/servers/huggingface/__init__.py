"""Loaders of Hugging Face folders: transformers, vLLM, and KServe's server, which runs either."""
