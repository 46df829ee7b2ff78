"""Model hubs: Hugging Face and ModelScope."""
