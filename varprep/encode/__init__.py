"""Records to examples: the tokenizer, the record shapes and the loss masks."""
