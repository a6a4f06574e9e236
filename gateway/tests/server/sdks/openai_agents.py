"""Streams an agent of the OpenAI Agents SDK that has one tool, through the API that is named."""

import asyncio
import sys

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

url, api, degrees = sys.argv[1:]
set_tracing_disabled(True)


@function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is {degrees} degrees in {city}."


async def main() -> None:
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="made-up")
    model = OpenAIResponsesModel("m", client) if api == "responses" else OpenAIChatCompletionsModel("m", client)
    settings = ModelSettings(temperature=0, max_tokens=100)
    agent = Agent(name="weather", model=model, model_settings=settings, tools=[get_weather])
    result = Runner.run_streamed(agent, "What is the weather in Paris?", max_turns=3)
    async for _ in result.stream_events():
        pass
    print(result.final_output)


asyncio.run(main())
