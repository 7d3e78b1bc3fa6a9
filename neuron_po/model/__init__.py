"""One model path for every device: a stock transformers model, PEFT's LoRA layout, and forest attention."""
