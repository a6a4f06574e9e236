"""Runs a LangChain agent with one tool, on the model `m` at the URL given, through the API that is named."""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model

url, api = sys.argv[1:]
settings = {
    "chat": {"model_provider": "openai", "base_url": f"{url}/v1", "api_key": "made-up"},
    "responses": {"model_provider": "openai", "base_url": f"{url}/v1", "api_key": "made-up", "use_responses_api": True},
    "messages": {"model_provider": "anthropic", "base_url": url, "api_key": "made-up"},
    "ollama": {"model_provider": "ollama", "base_url": url},
}


def read_note():
    """Reads the note."""
    return Path("note.txt").read_text()


agent = create_agent(init_chat_model("m", **settings[api]), [read_note])
print(agent.invoke({"messages": [{"role": "user", "content": "Read the note."}]})["messages"][-1].text)
