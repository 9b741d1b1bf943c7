"""What is done with a trained model: exporting it, scoring with it, and writing it for other tools."""
