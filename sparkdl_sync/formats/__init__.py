"""The model's card, and the migrations of what earlier releases stored."""
