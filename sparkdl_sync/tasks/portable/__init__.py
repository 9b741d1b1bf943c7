"""The name under which MLflow models that users have stored find their class."""
