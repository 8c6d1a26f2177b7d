"""Jobs over files in OpenAI's batch format, on one engine or on Ray."""
