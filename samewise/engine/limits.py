"""Limits on one request. docs/api.md lists them."""

BODY_BYTES = 16 * 2**20
CHOICES = 128  # n
SEQUENCES = 2048  # prompts times n, in one HTTP request
STOPS = 64
STOP_LENGTH = 1024
STOP_TOKEN_IDS = 256
LOGIT_BIASES = 4096
DRAFT_TOKENS = 64
MESSAGES = 16384
TOOLS = 512
GRAMMAR_LENGTH = 2**20  # characters of a schema, regex or grammar
SCHEMA_DEPTH = 64  # levels of JSON
NAME_LENGTH = 1024  # cache salts and request ids
