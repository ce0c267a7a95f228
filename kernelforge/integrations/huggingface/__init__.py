"""From a Hugging Face `config.json` to the spec that its model needs."""
