"""Gets workers from Spark and YARN, and launches a job on them. Nothing here imports torch."""
