"""HTTP: OpenAI's routes and the native ones, with authentication and metrics."""
