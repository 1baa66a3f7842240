"""The processors of pretrained Hugging Face models: `hf_processor` and `chat`."""
