"""A schema and a tool call, from `samewise serve`: python examples/structured.py [URL]"""

import sys
from typing import Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel, Field

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000"
client = OpenAI(base_url=f"{url}/v1", api_key="unused")


class Review(BaseModel):
    mood: Literal["positive", "negative"]
    stars: int = Field(ge=1, le=5)


class Weather(BaseModel):
    """Look up the weather in a city."""

    city: str = Field(max_length=30)


review = client.chat.completions.parse(
    model="default",
    messages=[{"role": "user", "content": "Rate this review in JSON: I loved every minute!"}],
    response_format=Review,
    temperature=0,
)
print(repr(review.choices[0].message.parsed))

# A model this small needs "required". Larger ones decide for themselves under "auto".
reply = client.chat.completions.parse(
    model="default",
    messages=[{"role": "user", "content": "What is the weather in Paris?"}],
    tools=[pydantic_function_tool(Weather)],
    tool_choice="required",
    parallel_tool_calls=False,
    temperature=0,
)
print(repr(reply.choices[0].message.tool_calls[0].function.parsed_arguments))
