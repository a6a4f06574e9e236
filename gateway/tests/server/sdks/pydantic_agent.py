"""Runs a pydantic-ai agent that has one tool, through the API that is named."""

import sys

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models import Model
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, api, degrees = sys.argv[1:]
Agent.instrument_all(False)


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is {degrees} degrees in {city}."


openai = OpenAIProvider(base_url=f"{url}/v1", api_key="made-up")
models: dict[str, Model] = {
    "chat": OpenAIChatModel("m", provider=openai),
    "responses": OpenAIResponsesModel("m", provider=openai),
    "messages": AnthropicModel("m", provider=AnthropicProvider(base_url=url, api_key="made-up")),
}
agent = Agent(models[api], tools=[get_weather], model_settings={"temperature": 0, "max_tokens": 100})
print(agent.run_sync("What is the weather in Paris?", usage_limits=UsageLimits(request_limit=3)).output)
