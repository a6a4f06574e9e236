// Streams an agent of the Vercel AI SDK that has one tool, through the API that is named.

const { createAnthropic } = require("@ai-sdk/anthropic");
const { createOpenAI } = require("@ai-sdk/openai");
const { stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const [url, api, degrees] = process.argv.slice(2);
const provider = { baseURL: `${url}/v1`, apiKey: "made-up" };
const models = {
  chat: createOpenAI(provider).chat("m"),
  responses: createOpenAI(provider).responses("m"),
  messages: createAnthropic(provider)("m"),
};

const result = streamText({
  model: models[api],
  prompt: "What is the weather in Paris?",
  tools: {
    get_weather: tool({
      description: "Get the current weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: async ({ city }) => `It is ${degrees} degrees in ${city}.`,
    }),
  },
  temperature: 0,
  maxOutputTokens: 100,
  stopWhen: stepCountIs(3),
  experimental_telemetry: { isEnabled: false },
  onError: ({ error }) => {
    console.error(error);
    process.exitCode = 1;
  },
});
result.text.then(console.log);
