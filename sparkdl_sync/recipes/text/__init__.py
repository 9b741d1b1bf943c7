"""Learning from text: fetching a Hugging Face encoder and its tokenizer, and the model made of them."""
