"""`patch` and an experts implementation for Hugging Face models. Importing this does not import transformers."""

from warpsmith.hf.registration import register_experts

register_experts()
