"""Builds a spark-submit command for YARN, runs it, and follows the job to its true exit code."""
