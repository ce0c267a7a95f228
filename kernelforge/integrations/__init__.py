"""What knows other projects: Hugging Face configs, and their RoPE tables."""
