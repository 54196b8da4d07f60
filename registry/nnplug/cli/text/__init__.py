"""What `generate` needs: an exported model's folder, its tokenizer, and the loop."""
