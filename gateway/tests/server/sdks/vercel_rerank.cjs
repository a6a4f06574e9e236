// Ranks documents with the Vercel AI SDK's Cohere provider, and prints the place of the best.

const { createCohere } = require("@ai-sdk/cohere");
const { rerank } = require("ai");

const [url, query, ...documents] = process.argv.slice(2);
rerank({
  model: createCohere({ baseURL: `${url}/v2`, apiKey: "made-up" }).reranking("m"),
  query,
  documents,
  providerOptions: { cohere: { maxTokensPerDoc: 32 } },
  experimental_telemetry: { isEnabled: false },
}).then(({ ranking }) => console.log(String(ranking[0].originalIndex)));
