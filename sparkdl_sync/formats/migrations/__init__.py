"""The only code that knows what earlier releases stored. Each module turns one format into today's form."""
