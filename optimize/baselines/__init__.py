"""The fine-tuning baselines: augmentation and LoRA."""
